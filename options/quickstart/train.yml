# MAT-light x2 in a few minutes on a CPU. `python -m mat_arch.quickstart` prepares the data and runs this file.
# The recipe is not the paper's: it reaches a fair result early, from a start that is already a cubic upscaler.
name: quickstart
model_type: MATModel
scale: 2
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: Photos
    type: PairedImageDataset
    dataroot_gt: datasets/quickstart/quickstart_train_HR_sub.lmdb
    dataroot_lq: datasets/quickstart/quickstart_train_LR_bicubic_X2_sub.lmdb
    io_backend:
      type: lmdb
    gt_size: 128
    use_hflip: true
    use_rot: true
    batch_size_per_gpu: 2
    num_worker_per_gpu: 0

network_g:
  type: MAT  # The defaults are MAT-light.
  upscale: 2

path:
  pretrain_network_g: ~

train:
  init: interpolate
  optim_g:
    type: Muon
    lr: !!float 1e-3
    adam_lr: !!float 2e-3
    momentum: 0.9
  scheduler:
    type: LinearDecayLR
  warmup_iter: 20
  total_iter: 400
  pixel_opt:
    type: MSELoss  # It learns edges sooner than L1 does.
    loss_weight: 100  # Keeps the gradients well above Adam's epsilon.

logger:
  print_freq: 50
  save_checkpoint_freq: 200
  use_tb_logger: false
