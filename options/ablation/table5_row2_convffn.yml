# Table 5: row 1 with a residual 5 x 5 depth-wise convolution.
base: ../train/MAT_light_x2.yml
name: table5_row2_convffn
network_g:
  type: MATVariant
  ffn: ConvFFN
