# DiffusionEdge on NYUDv2, stage 2 of 3: the denoiser.
extends: bsds500/diffusion
init: runs/nyudv2-diffusion-codec/last.ckpt
data:
  name: nyudv2
  root: data/NYUD
  train_on_val: true
  repeat: 400
  augment: {scale: [1, 1]}
