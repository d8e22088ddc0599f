# Figure 7: ART's dense and sparse windows. The paper gives no sizes: 8 x 8 pixels, adjacent or 8 apart.
base: ../train/MAT_light_x2.yml
name: figure7_da_sa
network_g:
  type: MATVariant
  attention: [WindowAttention, SparseWindowAttention]
  window_size: 8
