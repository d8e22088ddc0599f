# Table 6: LAB, MA and SMA. This is MAT-light, so all tables can share one run.
base: ../train/MAT_light_x2.yml
name: table6_row4_all
