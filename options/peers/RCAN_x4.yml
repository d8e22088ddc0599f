# BasicSR's RCAN x4, for `python -m mat_arch.analyze`. `complexity` needs no weights.
name: RCAN_x4
scale: 4
network_g:
  type: RCAN
  upscale: 4
  num_in_ch: 3
  num_out_ch: 3
  num_feat: 64
  num_group: 10
  num_block: 20
path:
  pretrain_network_g: experiments/pretrained_models/RCAN_x4.pth
