# MAT-light x2 in a few minutes on a CPU. `python -m mat_arch.quickstart` prepares the data and runs this file.
# The recipe is that of options/train/MAT_light_x2_fast.yml, and not the paper's.
name: quickstart
model_type: MATModel
scale: 2
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: Photos
    type: MATPairedDataset
    dataroot_gt: datasets/quickstart/quickstart_train_HR_sub.lmdb
    dataroot_lq: datasets/quickstart/quickstart_train_LR_bicubic_X2_sub.lmdb
    io_backend:
      type: lmdb
    gt_size: 128
    use_hflip: true
    use_rot: true
    detail_draws: 4
    batch_size_per_gpu: 2
    num_worker_per_gpu: 0

network_g:
  type: MAT  # The defaults are MAT-light.
  upscale: 2

path:
  pretrain_network_g: ~

train:
  total_iter: 400
  warmup_iter: 50
  init: interpolate
  init_gain: 5
  optim_g:
    type: SOAP
    lr: !!float 3e-3
    first_lr: !!float 5e-3
    upsampler_lr: !!float 5e-5
    lr_factors: {conv: 0.5, channel: 4, position: 20}
    weight_decay: 0.1
    normalize: true
  scheduler:
    type: LinearDecayLR
  pixel_opt:
    type: PatchRMSELoss

logger:
  print_freq: 50
  save_checkpoint_freq: 200
  use_tb_logger: false
