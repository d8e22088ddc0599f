# MAT x3 on the five benchmarks. Missing datasets are skipped.
name: MAT_x3
model_type: SRModel
scale: 3
num_gpu: auto
manual_seed: 0

datasets:
  test_1:
    name: Set5
    type: PairedImageDataset
    dataroot_gt: datasets/Set5/GTmod3
    dataroot_lq: datasets/Set5/LRbicx3
    io_backend:
      type: disk

  test_2:
    name: Set14
    type: PairedImageDataset
    dataroot_gt: datasets/Set14/GTmod3
    dataroot_lq: datasets/Set14/LRbicx3
    io_backend:
      type: disk

  test_3:
    name: BSD100
    type: PairedImageDataset
    dataroot_gt: datasets/BSD100/GTmod3
    dataroot_lq: datasets/BSD100/LRbicx3
    io_backend:
      type: disk

  test_4:
    name: Urban100
    type: PairedImageDataset
    dataroot_gt: datasets/Urban100/GTmod3
    dataroot_lq: datasets/Urban100/LRbicx3
    io_backend:
      type: disk

  test_5:
    name: Manga109
    type: PairedImageDataset
    dataroot_gt: datasets/Manga109/GTmod3
    dataroot_lq: datasets/Manga109/LRbicx3
    io_backend:
      type: disk

network_g:
  type: MAT
  upscale: 3
  num_in_ch: 3
  num_out_ch: 3
  num_feat: 156
  num_block: 6
  depth: 6
  num_head: 6
  kernel_sizes: [13, 15, 17]
  dilations: [[1, 1, 1], [4, 4, 3]]
  expanded_ratio: 2
  squeeze_factor: 2
  local_dwconv: 3
  mlp_ratio: 2
  dw_sizes: [1, 3, 5, 7]
  rel_pos_bias: true
  qkv_bias: true
  img_range: 1
  upsampler: pixelshuffle

path:
  # Trained by options/train/MAT_x3.yml. For other weights: --force_yml path:pretrain_network_g=FILE
  pretrain_network_g: experiments/MAT_x3/models/net_g_latest.pth
  param_key_g: params_ema
  strict_load_g: true

val:
  save_img: true
  suffix: ~
  metrics:
    psnr:
      type: calculate_psnr
      crop_border: 3
      test_y_channel: true
    ssim:
      type: calculate_ssim
      crop_border: 3
      test_y_channel: true
