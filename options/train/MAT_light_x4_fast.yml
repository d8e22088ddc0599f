# MAT-light x4 from the x2 run, with this package's fast training recipe and the paper's network: see docs/model-card.md.
# The learning-rate schedule adapts to total_iter, so increase that as far as your time allows.
name: MAT_light_x4_fast
model_type: MATModel
scale: 4
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: DIV2K
    type: MATPairedDataset
    dataroot_gt: datasets/DIV2K/DIV2K_train_HR_sub.lmdb
    dataroot_lq: datasets/DIV2K/DIV2K_train_LR_bicubic_X4_sub.lmdb
    io_backend:
      type: lmdb
    gt_size: 256
    use_hflip: true
    use_rot: true
    detail_draws: 4  # Draw four random patches and keep the most detailed.
    batch_size_per_gpu: 2
    num_worker_per_gpu: 0  # On a GPU, increase this and the batch size.

  val:
    name: Set5
    type: MATPairedDataset
    dataroot_gt: datasets/Set5/GTmod4
    dataroot_lq: datasets/Set5/LRbicx4
    io_backend:
      type: disk

network_g:
  type: MAT  # The defaults are MAT-light.
  upscale: 4

path:
  pretrain_network_g: experiments/MAT_light_x2_fast/models/net_g_latest.pth  # or MAT_light_x2, the shipped weights
  strict_load_g: false  # The upsampler has another shape.

train:
  total_iter: 2500
  warmup_iter: 50
  init: interpolate  # Initialise the upsampler by interpolating the x2 one.
  precision: bf16  # Use fp32 on hardware without bf16 instructions.
  optim_g:
    type: SOAP
    lr: !!float 3e-3
    first_lr: !!float 5e-3
    upsampler_lr: !!float 5e-5  # The upsampler's weights are far smaller than usual.
    lr_factors: {conv: 0.5, channel: 4, position: 20}
    weight_decay: 0.1
    normalize: true  # Normalize the gradients, so easy batches count as much as hard ones.
  scheduler:
    type: LinearDecayLR
  pixel_opt:
    type: PatchRMSELoss

val:
  val_freq: 1000
  save_img: false
  metrics:
    psnr:
      type: calculate_psnr
      crop_border: 4
      test_y_channel: true

logger:
  print_freq: 100
  save_checkpoint_freq: 500
  use_tb_logger: true
