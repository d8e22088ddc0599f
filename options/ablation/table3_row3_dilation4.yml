# Table 3: SMA with a dilation of 4.
base: ../train/MAT_light_x2.yml
name: table3_row3_dilation4
network_g:
  dilations: [[1, 1, 1], [4, 4, 4]]
