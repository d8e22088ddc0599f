# Table 3: SMA with a dilation of 2.
base: ../train/MAT_light_x2.yml
name: table3_row2_dilation2
network_g:
  dilations: [[1, 1, 1], [2, 2, 2]]
