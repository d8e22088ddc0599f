# Figure 7: SwinIR's windows and shifted windows. The paper gives no size: 8 is SwinIR-light's.
base: ../train/MAT_light_x2.yml
name: figure7_wa_swa
network_g:
  type: MATVariant
  attention: [WindowAttention, ShiftedWindowAttention]
  window_size: 8
