# MAT x2 on DF2K, from scratch, with the paper's settings. docs/options.md lists every key.
name: MAT_x2
model_type: SRModel
scale: 2
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: DF2K
    type: PairedImageDataset
    dataroot_gt: datasets/DF2K/DF2K_train_HR_sub.lmdb
    dataroot_lq: datasets/DF2K/DF2K_train_LR_bicubic_X2_sub.lmdb
    io_backend:
      type: lmdb
    gt_size: 128
    use_hflip: true
    use_rot: true
    batch_size_per_gpu: 4
    num_worker_per_gpu: 6
    pin_memory: true

  # net_g_best.pth is selected on the first benchmark that exists. Missing datasets are skipped.
  val_1:
    name: Set5
    type: PairedImageDataset
    dataroot_gt: datasets/Set5/GTmod2
    dataroot_lq: datasets/Set5/LRbicx2
    io_backend:
      type: disk

  val_2:
    name: Set14
    type: PairedImageDataset
    dataroot_gt: datasets/Set14/GTmod2
    dataroot_lq: datasets/Set14/LRbicx2
    io_backend:
      type: disk

  val_3:
    name: BSD100
    type: PairedImageDataset
    dataroot_gt: datasets/BSD100/GTmod2
    dataroot_lq: datasets/BSD100/LRbicx2
    io_backend:
      type: disk

  val_4:
    name: Urban100
    type: PairedImageDataset
    dataroot_gt: datasets/Urban100/GTmod2
    dataroot_lq: datasets/Urban100/LRbicx2
    io_backend:
      type: disk

  val_5:
    name: Manga109
    type: PairedImageDataset
    dataroot_gt: datasets/Manga109/GTmod2
    dataroot_lq: datasets/Manga109/LRbicx2
    io_backend:
      type: disk

network_g:
  type: MAT
  upscale: 2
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
  pretrain_network_g: ~
  strict_load_g: true
  resume_state: ~

train:
  total_iter: 500000
  warmup_iter: -1
  ema_decay: 0.999
  effective_batch: ~  # 32 gives the total batch size of the authors' 8 GPUs on any number of devices
  precision: fp32  # or tf32, bf16, fp16
  optim_g:
    type: Adam
    lr: !!float 2e-4
    weight_decay: 0
    betas: [0.9, 0.99]
  scheduler:
    type: MultiStepLR
    milestones: [250000, 400000, 450000, 475000]
    gamma: 0.5
  pixel_opt:
    type: L1Loss
    loss_weight: 1.0
    reduction: mean

val:
  val_freq: 5000
  save_img: false
  metrics:
    psnr:
      type: calculate_psnr
      crop_border: 2
      test_y_channel: true
    ssim:
      type: calculate_ssim
      crop_border: 2
      test_y_channel: true

logger:
  print_freq: 100
  save_checkpoint_freq: 5000
  use_tb_logger: true

dist_params:
  backend: nccl
  port: 29500
