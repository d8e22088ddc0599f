base: adam.yml
name: soap
train:
  optim_g: {type: SOAP, lr: 0.01, upsampler_lr: 0.002}
  pixel_opt: {type: PatchRMSELoss}
