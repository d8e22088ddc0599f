# Table 5: two linear layers in place of MSConvStar.
base: ../train/MAT_light_x2.yml
name: table5_row1_ffn
network_g:
  type: MATVariant
  ffn: FFN
