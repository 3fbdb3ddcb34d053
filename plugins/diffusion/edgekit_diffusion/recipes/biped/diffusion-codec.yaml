# DiffusionEdge on BIPED, stage 1 of 3: the autoencoder.
extends: bsds500/diffusion-codec
data:
  name: biped
  root: data/BIPEDv2
  batch_size: 8
  train_on_val: true
  repeat: 400
  augment: {scale: [1, 1]}
