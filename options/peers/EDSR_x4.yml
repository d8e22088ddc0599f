# BasicSR's EDSR x4, for `python -m mat_arch.analyze`. `complexity` needs no weights.
name: EDSR_x4
scale: 4
network_g:
  type: EDSR
  upscale: 4
  num_in_ch: 3
  num_out_ch: 3
  num_feat: 256
  num_block: 32
  res_scale: 0.1
path:
  pretrain_network_g: experiments/pretrained_models/EDSR_x4.pth
