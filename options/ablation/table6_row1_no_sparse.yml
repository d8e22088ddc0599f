# Table 6: MA in place of SMA. The same network as table3_row1_dilation1.
base: ../train/MAT_light_x2.yml
name: table6_row1_no_sparse
network_g:
  dilations: [[1, 1, 1], [1, 1, 1]]
