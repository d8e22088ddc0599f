# Table 4: row 3 with three window sizes. This is MAT-light, so all tables can share one run.
base: ../train/MAT_light_x2.yml
name: table4_row4_multi_range
