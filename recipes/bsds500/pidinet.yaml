# PiDiNet with MatchED on BSDS500 only, on the published schedule of 14 epochs of 28,800 samples. It
# uses 96 random crops of each image instead of the published 96 fixed whole-image augmentations.
detector: {name: pidinet, size: base}
data:
  name: bsds500
  root: data/BSDS500
  train_on_val: true
  repeat: 96
  crop: 320
  batch_size: 24
  augment: {flip: true, rotate: 180, scale: [0.5, 1.5]}
matched: {start: 0.5, weight: 1.0, alpha: 25, max_distance: 4, min_confidence: 0.01}
optimizer: {name: adam, lr: 5e-3, betas: [0.9, 0.99], weight_decay: 1e-4, decay_biases: true}
schedule: {decay: steps, warmup: 0, milestones: [0.57143, 0.85714]}  # after epochs 8 and 12
trainer: {max_epochs: 14}
