# Evaluates the weights from train.yml on three photographs that were not used for training.
name: quickstart
model_type: MATModel
scale: 2
num_gpu: auto
manual_seed: 0

datasets:
  test_1:
    name: Photos
    type: MATPairedDataset
    dataroot_gt: datasets/quickstart/GTmod2
    dataroot_lq: datasets/quickstart/LRbicx2
    io_backend:
      type: disk

network_g:
  type: MAT
  upscale: 2

path:
  pretrain_network_g: experiments/quickstart/models/net_g_latest.pth

val:
  save_img: true
  suffix: MAT
  metrics:
    psnr:
      type: calculate_psnr
      crop_border: 2
      test_y_channel: true
    ssim:
      type: calculate_ssim
      crop_border: 2
      test_y_channel: true
