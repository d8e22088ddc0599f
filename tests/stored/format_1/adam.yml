name: adam
scale: 2
num_gpu: 0
manual_seed: 1
datasets:
  train:
    dataroot_gt: Tiny/Tiny_train_HR_sub.lmdb
    dataroot_lq: Tiny/Tiny_train_LR_bicubic_X2_sub.lmdb
    gt_size: 16
    batch_size_per_gpu: 2
network_g:
  type: MAT
  backend: torch
  num_feat: 8
  num_block: 1
  depth: 2
  num_head: 2
  kernel_sizes: [3, 5]
  dilations: [[1, 1], [3, 2]]
  dw_sizes: [1, 3]
train:
  total_iter: 4
  ema_decay: 0.5
  optim_g: {type: Adam, lr: 0.01}
  scheduler: {type: MultiStepLR, milestones: [2], gamma: 0.5}
  pixel_opt: {type: MSELoss}
logger: {print_freq: 1, save_checkpoint_freq: 3}
