# The default x2 weights: MAT-light for ordinary files, which may be resized, blurred, noisy or compressed.
# docs/model-card.md says how to build the data, and docs/options.md describes the `degradation` keys.
name: MAT_light_real_x2
model_type: MATModel
scale: 2
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: Open
    type: MATDegradedDataset
    dataroot_gt: datasets/Open/Open_train_HR_sub.lmdb
    io_backend:
      type: lmdb
    gt_size: 128
    use_hflip: true
    use_rot: true
    detail_draws: 2
    batch_size_per_gpu: 6
    num_worker_per_gpu: 0  # On a GPU, raise this and the batch.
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
    dataroot_gt: datasets/Open/held_out/GTmod2
    io_backend:
      type: disk

  val_1:
    name: Clean
    type: MATPairedDataset
    dataroot_gt: datasets/Open/held_out/GTmod2
    dataroot_lq: datasets/Open/held_out/LRbicx2
    io_backend:
      type: disk

network_g:
  type: MAT  # The defaults are MAT-light.
  upscale: 2

path:
  pretrain_network_g: experiments/MAT_light_real_x4/models/net_g_latest.pth  # or MAT_light_real_x4
  strict_load_g: false  # The upsampler has another shape.

train:
  total_iter: 2600
  warmup_iter: 50
  init: interpolate  # The upsampler starts as the x4 one, interpolated.
  precision: bf16  # Use fp32 on hardware without bf16 instructions.
  optim_g:
    type: SOAP
    lr: !!float 1.2e-3
    first_lr: !!float 2e-3
    upsampler_lr: !!float 3e-5  # Its weights are far smaller than usual.
    lr_factors: {conv: 0.5, channel: 4, position: 20}
    weight_decay: 0.1
    normalize: true  # Easy batches count as much as hard ones.
  scheduler:
    type: LinearDecayLR
  pixel_opt:
    type: PatchRMSELoss
    flat_weight: 0.1  # Flat colours stay flat out to the corners.

val:
  val_freq: 5000
  save_img: false
  metrics:
    psnr:
      type: calculate_psnr
      crop_border: 2
      test_y_channel: true

logger:
  print_freq: 100
  save_checkpoint_freq: 250
  use_tb_logger: true
