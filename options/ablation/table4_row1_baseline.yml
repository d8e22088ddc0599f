# Table 4: regional attention with one window size, a plain FFN, no LAB and no dilation.
base: ../train/MAT_light_x2.yml
name: table4_row1_baseline
network_g:
  type: MATVariant
  kernel_sizes: [9]
  dilations: [[1], [1]]
  ffn: FFN
  lab: Identity
