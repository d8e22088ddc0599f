# Figure 7: three window sizes. This is MAT-light, so all tables can share one run.
base: ../train/MAT_light_x2.yml
name: figure7_ma_sma
