# Table 3: the largest dilations that fit the training patch. This is MAT-light, so all tables can share one run.
base: ../train/MAT_light_x2.yml
name: table3_row4_maximum
