# DiffusionEdge on BIPED, stage 2 of 3: the denoiser.
extends: bsds500/diffusion
init: runs/biped-diffusion-codec/last.ckpt
data:
  name: biped
  root: data/BIPEDv2
  batch_size: 8
  train_on_val: true
  repeat: 400
  augment: {scale: [1, 1]}
