# Table 3: SMA with a dilation of 1.
base: ../train/MAT_light_x2.yml
name: table3_row1_dilation1
network_g:
  dilations: [[1, 1, 1], [1, 1, 1]]
