# DiffusionEdge on Multicue's boundaries, stage 2 of 3: the denoiser.
extends: bsds500/diffusion
init: runs/multicue-diffusion-codec/last.ckpt
data:
  name: multicue
  root: data/multicue
  kind: boundaries
  batch_size: 8
  train_on_val: true
  repeat: 400
  augment: {scale: [1, 1]}
