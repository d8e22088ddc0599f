# Table 6: no LAB. The paper gives no width for MSConvStar: 142 channels come closest to MAT-light's parameters.
base: ../train/MAT_light_x2.yml
name: table6_row3_no_local
network_g:
  type: MATVariant
  lab: Identity
  mlp_ratio: 2.37
