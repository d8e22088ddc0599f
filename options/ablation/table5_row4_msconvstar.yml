# Table 5: four sizes. MAT-light itself, so one run serves every table.
base: ../train/MAT_light_x2.yml
name: table5_row4_msconvstar
