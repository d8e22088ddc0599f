# Table 6: SMA in place of MA.
base: ../train/MAT_light_x2.yml
name: table6_row2_no_regional
network_g:
  dilations: [[9, 7, 5], [9, 7, 5]]
