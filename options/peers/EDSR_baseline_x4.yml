# BasicSR's EDSR, as EDSR-baseline x4, for `python -m mat_arch.analyze`. `complexity` needs no weights.
name: EDSR_baseline_x4
scale: 4
network_g:
  type: EDSR
  upscale: 4
  num_in_ch: 3
  num_out_ch: 3
  num_feat: 64
  num_block: 16
path:
  pretrain_network_g: experiments/pretrained_models/EDSR_baseline_x4.pth
