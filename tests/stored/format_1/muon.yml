base: adam.yml
name: muon
train:
  optim_g: {type: Muon, lr: 0.01, upsampler_lr: 0.002}
