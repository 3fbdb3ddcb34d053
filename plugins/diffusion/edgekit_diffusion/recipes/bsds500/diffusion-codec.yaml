# DiffusionEdge, stage 1 of 3: the autoencoder, trained only on the labels.
detector: {name: diffusion, codec: autoencoder, stage: codec}
data:
  name: bsds500
  root: data/BSDS500
  train_on_val: true
  crop: 320
  batch_size: 16
  repeat: 400
  augment: {flip: true, scale: [0.8, 1.6]}  # A crop covers between all and a quarter of the image.
optimizer: {name: adamw, lr: 5e-6}
schedule: {decay: none, warmup: 0}
trainer: {max_steps: 150000, limit_val_batches: 0}
