# BasicSR's SwinIR, as SwinIR-light x4, for `python -m mat_arch.analyze`. `complexity` needs no weights.
name: SwinIR_light_x4
scale: 4
network_g:
  type: SwinIR
  upscale: 4
  img_size: 64
  window_size: 8
  depths: [6, 6, 6, 6]
  embed_dim: 60
  num_heads: [6, 6, 6, 6]
  mlp_ratio: 2
  upsampler: pixelshuffledirect
path:
  pretrain_network_g: experiments/pretrained_models/SwinIR_light_x4.pth
