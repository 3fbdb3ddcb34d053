# DiffusionEdge on Multicue's boundaries, stage 1 of 3: the autoencoder.
# The paper has no settings for Multicue, so this recipe uses those for BIPED.
extends: bsds500/diffusion-codec
data:
  name: multicue
  root: data/multicue
  kind: boundaries
  batch_size: 8
  train_on_val: true
  repeat: 400
  augment: {scale: [1, 1]}
