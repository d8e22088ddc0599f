# Table 5: the star operation after a depth-wise convolution with one kernel size.
base: ../train/MAT_light_x2.yml
name: table5_row3_convstar
network_g:
  dw_sizes: [5]
