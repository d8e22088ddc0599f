# Table 3: the largest dilations that fit the training patch. MAT-light itself, so one run serves every table.
base: ../train/MAT_light_x2.yml
name: table3_row4_maximum
