# MAT-light x3 from the x4 run, with this package's fast training recipe and the paper's network: see docs/model-card.md.
# The learning-rate schedule adapts to total_iter, so increase that as far as your time allows.
name: MAT_light_x3_fast
model_type: MATModel
scale: 3
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: DIV2K
    type: MATPairedDataset
    dataroot_gt: datasets/DIV2K/DIV2K_train_HR_sub.lmdb
    dataroot_lq: datasets/DIV2K/DIV2K_train_LR_bicubic_X3_sub.lmdb
    io_backend:
      type: lmdb
    gt_size: 288
    use_hflip: true
    use_rot: true
    detail_draws: 2  # Draw two random patches and keep the more detailed.
    batch_size_per_gpu: 12  # This is for a GPU. On a CPU, use 2 to 4.
    num_worker_per_gpu: 6

  val:
    name: Set5
    type: MATPairedDataset
    dataroot_gt: datasets/Set5/GTmod3
    dataroot_lq: datasets/Set5/LRbicx3
    io_backend:
      type: disk

network_g:
  type: MAT  # The defaults are MAT-light.
  upscale: 3

path:
  pretrain_network_g: experiments/MAT_light_x4_fast/models/net_g_latest.pth  # or MAT_light_x4, the shipped weights
  strict_load_g: false  # The upsampler has another shape.

train:
  total_iter: 2000
  warmup_iter: 100
  init: interpolate  # Initialise the upsampler by interpolating the x4 one.
  precision: bf16  # Use fp32 on hardware without bf16 instructions.
  cuda_graph: true
  optim_g:
    type: SOAP
    lr: !!float 8e-4
    first_lr: !!float 1e-3
    upsampler_lr: !!float 3e-5  # The upsampler's weights are far smaller than usual.
    lr_factors: {conv: 0.5, channel: 3, position: 10}
    weight_decay: 0.1
    normalize: true  # Normalize the gradients, so easy batches count as much as hard ones.
  scheduler:
    type: LinearDecayLR
  pixel_opt:
    type: PatchRMSELoss

val:
  val_freq: 5000
  save_img: false
  metrics:
    psnr:
      type: calculate_psnr
      crop_border: 3
      test_y_channel: true

logger:
  print_freq: 200
  save_checkpoint_freq: 1000
  use_tb_logger: true
