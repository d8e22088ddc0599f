# MAT-light x3 on DIV2K, from the x2 run, with the paper's settings. docs/options.md lists every key.
name: MAT_light_x3
model_type: SRModel
scale: 3
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: DIV2K
    type: PairedImageDataset
    dataroot_gt: datasets/DIV2K/DIV2K_train_HR_sub.lmdb
    dataroot_lq: datasets/DIV2K/DIV2K_train_LR_bicubic_X3_sub.lmdb
    io_backend:
      type: lmdb
    gt_size: 192
    use_hflip: true
    use_rot: true
    batch_size_per_gpu: 8
    num_worker_per_gpu: 6
    pin_memory: true

  # net_g_best.pth is selected on the first benchmark that exists. Missing datasets are skipped.
  val_1:
    name: Set5
    type: PairedImageDataset
    dataroot_gt: datasets/Set5/GTmod3
    dataroot_lq: datasets/Set5/LRbicx3
    io_backend:
      type: disk

  val_2:
    name: Set14
    type: PairedImageDataset
    dataroot_gt: datasets/Set14/GTmod3
    dataroot_lq: datasets/Set14/LRbicx3
    io_backend:
      type: disk

  val_3:
    name: BSD100
    type: PairedImageDataset
    dataroot_gt: datasets/BSD100/GTmod3
    dataroot_lq: datasets/BSD100/LRbicx3
    io_backend:
      type: disk

  val_4:
    name: Urban100
    type: PairedImageDataset
    dataroot_gt: datasets/Urban100/GTmod3
    dataroot_lq: datasets/Urban100/LRbicx3
    io_backend:
      type: disk

  val_5:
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
  num_feat: 60
  num_block: 4
  depth: 4
  num_head: 6
  kernel_sizes: [7, 9, 11]
  dilations: [[1, 1, 1], [9, 7, 5]]
  expanded_ratio: 1
  squeeze_factor: 4
  local_dwconv: 3
  mlp_ratio: 2
  dw_sizes: [1, 3, 5, 7]
  rel_pos_bias: true
  qkv_bias: true
  img_range: 1
  upsampler: pixelshuffledirect

path:
  pretrain_network_g: experiments/MAT_light_x2/models/net_g_latest.pth
  strict_load_g: false  # the upsampler is new
  resume_state: ~

train:
  total_iter: 250000
  warmup_iter: -1
  ema_decay: 0.999
  effective_batch: ~  # 64 gives the total batch size of the authors' 8 GPUs on any number of devices
  precision: fp32  # or tf32, bf16, fp16
  optim_g:
    type: Adam
    lr: !!float 5e-4
    weight_decay: 0
    betas: [0.9, 0.99]
  scheduler:
    type: MultiStepLR
    milestones: [125000, 200000, 225000, 240000]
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
      crop_border: 3
      test_y_channel: true
    ssim:
      type: calculate_ssim
      crop_border: 3
      test_y_channel: true

logger:
  print_freq: 100
  save_checkpoint_freq: 5000
  use_tb_logger: true

dist_params:
  backend: nccl
  port: 29500
