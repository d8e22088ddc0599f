# Figure 7: one window size, dense and sparse. The paper gives no size: this is table4_row3_msconvstar's network.
base: ../train/MAT_light_x2.yml
name: figure7_ra_sga
network_g:
  kernel_sizes: [9]
  dilations: [[1], [7]]
