# Table 4: row 3 with three ranges. MAT-light itself, so one run serves every table.
base: ../train/MAT_light_x2.yml
name: table4_row4_multi_range
