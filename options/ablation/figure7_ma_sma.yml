# Figure 7: three ranges. MAT-light itself, so one run serves every table.
base: ../train/MAT_light_x2.yml
name: figure7_ma_sma
