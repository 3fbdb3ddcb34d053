# DiffusionEdge on NYUDv2, stage 1 of 3: the autoencoder.
extends: bsds500/diffusion-codec
data:
  name: nyudv2
  root: data/NYUD
  train_on_val: true
  repeat: 400
  augment: {scale: [1, 1]}
