# Table 6: LAB, MA and SMA. MAT-light itself, so one run serves every table.
base: ../train/MAT_light_x2.yml
name: table6_row4_all
