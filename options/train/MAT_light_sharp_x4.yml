# The x4 weights of `upscale --sharp`: the default ones, trained on with LPIPS and a discriminator.
# It needs the `lpips` extra. docs/model-card.md says how to build the data.
name: MAT_light_sharp_x4
model_type: MATGANModel
scale: 4
num_gpu: auto
manual_seed: 0
channels_last: true

datasets:
  train:
    name: Open
    type: MATDegradedDataset
    dataroot_gt: datasets/Open/Open_train_HR_sub.lmdb
    io_backend:
      type: lmdb
    gt_size: 256
    use_hflip: true
    use_rot: true
    detail_draws: 2
    batch_size_per_gpu: 8  # This is for a GPU. On a CPU, use 2 to 4.
    num_worker_per_gpu: 6
    degradation:
      resize: {bicubic: 18, lanczos: 6, box: 6, nearest: 5, bilinear: 2, hamming: 1, aliased: 2}
      rendered_prob: 0.5
      clean_prob: 0.42
      blur_prob: 0.25
      blur_sigma: [0.1, 0.6]
      noise_prob: 0.3
      noise_sigma: [1, 12]
      grey_noise_prob: 0.35
      coarse_noise_prob: 0.2
      compression: {jpeg: 15, webp: 4, none: 1}
      jpeg_quality: [30, 97]
      webp_quality: [45, 95]
      chroma_subsampling_prob: 0.8
      second_jpeg_prob: 0.12
      off_grid_prob: 0.8

  val:
    name: Damaged
    type: MATDegradedDataset
    dataroot_gt: datasets/Open/held_out/GTmod4
    io_backend:
      type: disk

  val_1:
    name: Clean
    type: MATPairedDataset
    dataroot_gt: datasets/Open/held_out/GTmod4
    dataroot_lq: datasets/Open/held_out/LRbicx4
    io_backend:
      type: disk

network_g:
  type: MAT  # The defaults are MAT-light.
  upscale: 4

network_d:
  type: UNetDiscriminatorSN
  num_in_ch: 3
  num_feat: 64

path:
  pretrain_network_g: MAT_light_real_x4

train:
  total_iter: 3000
  warmup_iter: 100
  ema_decay: 0.995
  precision: bf16  # Use fp32 on hardware without bf16 instructions.
  optim_g:
    type: SOAP
    lr: !!float 5e-4
    first_lr: !!float 6e-4
    upsampler_lr: !!float 2e-5  # The upsampler's weights are far smaller than usual.
    lr_factors: {conv: 0.5, channel: 3, position: 10}
    normalize: true
  optim_d:
    type: Adam
    lr: !!float 3e-4
    betas: [0.8, 0.99]
  scheduler:
    type: LinearDecayLR
    decay_iter: 1500
  losses:
    - type: PatchRMSELoss
      flat_weight: 0.06
    - type: LPIPSLoss
      loss_weight: 0.3
      bf16: true
  gan_opt:
    type: GANLoss
    gan_type: vanilla
    loss_weight: 0.04

val:
  val_freq: 5000
  save_img: false
  metrics:
    psnr:
      type: calculate_psnr
      crop_border: 4
      test_y_channel: true

logger:
  print_freq: 200
  save_checkpoint_freq: 1000
  use_tb_logger: true
