# Table 4: row 2 with MSConvStar.
base: ../train/MAT_light_x2.yml
name: table4_row3_msconvstar
network_g:
  kernel_sizes: [9]
  dilations: [[1], [7]]
