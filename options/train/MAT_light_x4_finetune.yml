# The package's own MAT-light x4, trained further on your images:
#   python -m mat_arch.prepare train MY_IMAGES datasets/Mine
#   python -m mat_arch.train -opt options/train/MAT_light_x4_finetune.yml
# docs/model-card.md says what to change for x2 and x3, and for pairs of your own.
name: MAT_light_x4_finetune
model_type: SRModel
scale: 4
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: Mine
    type: PairedImageDataset
    dataroot_gt: datasets/Mine/Mine_train_HR_sub.lmdb
    dataroot_lq: datasets/Mine/Mine_train_LR_bicubic_X4_sub.lmdb
    io_backend:
      type: lmdb
    gt_size: 256
    use_hflip: true
    use_rot: true
    detail_draws: 4  # Each patch is the most detailed of four.
    batch_size_per_gpu: 2
    num_worker_per_gpu: 0  # On a GPU, raise this and the batch.

network_g:
  type: MAT  # The defaults are MAT-light.

path:
  pretrain_network_g: MAT_light_x4

train:
  total_iter: 2000
  warmup_iter: 50
  precision: fp32  # bf16 is faster on hardware that has it.
  optim_g:
    type: SOAP
    lr: !!float 4e-4
    first_lr: !!float 2e-3  # The first convolution's weights are far larger than usual,
    upsampler_lr: !!float 1e-5  # and the upsampler's far smaller.
  scheduler:
    type: LinearDecayLR
  pixel_opt:
    type: PatchRMSELoss

logger:
  print_freq: 100
  save_checkpoint_freq: 500
  use_tb_logger: true
