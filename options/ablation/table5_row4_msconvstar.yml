# Table 5: MSConvStar with four kernel sizes. This is MAT-light, so all tables can share one run.
base: ../train/MAT_light_x2.yml
name: table5_row4_msconvstar
