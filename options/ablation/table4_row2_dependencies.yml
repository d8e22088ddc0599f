# Table 4: row 1 with LAB and sparse blocks. The paper gives no dilation: its rule gives 64 // 9 = 7.
base: ../train/MAT_light_x2.yml
name: table4_row2_dependencies
network_g:
  type: MATVariant
  kernel_sizes: [9]
  dilations: [[1], [7]]
  ffn: FFN
