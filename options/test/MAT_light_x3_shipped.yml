# The shipped MAT-light x3 on the five benchmarks. Missing datasets are skipped.
name: MAT_light_x3_shipped
model_type: MATModel
scale: 3
num_gpu: auto
manual_seed: 0

datasets:
  test_1:
    name: Set5
    type: MATPairedDataset
    dataroot_gt: datasets/Set5/GTmod3
    dataroot_lq: datasets/Set5/LRbicx3
    io_backend:
      type: disk

  test_2:
    name: Set14
    type: MATPairedDataset
    dataroot_gt: datasets/Set14/GTmod3
    dataroot_lq: datasets/Set14/LRbicx3
    io_backend:
      type: disk

  test_3:
    name: BSD100
    type: MATPairedDataset
    dataroot_gt: datasets/BSD100/GTmod3
    dataroot_lq: datasets/BSD100/LRbicx3
    io_backend:
      type: disk

  test_4:
    name: Urban100
    type: MATPairedDataset
    dataroot_gt: datasets/Urban100/GTmod3
    dataroot_lq: datasets/Urban100/LRbicx3
    io_backend:
      type: disk

  test_5:
    name: Manga109
    type: MATPairedDataset
    dataroot_gt: datasets/Manga109/GTmod3
    dataroot_lq: datasets/Manga109/LRbicx3
    io_backend:
      type: disk

network_g:
  type: MAT  # The defaults are MAT-light.
  upscale: 3

path:
  pretrain_network_g: MAT_light_x3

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
