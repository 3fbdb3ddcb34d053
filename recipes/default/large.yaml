# The shipped `large` model: a frozen DINOv2 alongside a small convolutional backbone. Each image
# has five fixed crops, whose DINOv2 features are cached in 13 GB of disk space.
detector:
  name: outline
  foundation: vit_base_patch14_reg4_dinov2.lvd142m
  frozen: true
  patch: 8
  widths: [32, 64, 128, 96]
  drop_path: 0.2
  context: 32
data:
  name: bsds500
  root: data/BSDS500
  train_on_val: 70
  crop: 320
  batch_size: 4
  augment:
    flip: true
    rotate: 10
    scale: [0.85, 1.3]
    colour: 0.4
    blank: 0.01
    views: 5
    label_offset: [0.9, 0.9]
    ignore_border: 3
matched: {start: 0.5, weight: 0.25, widths: [16, 16, 16, 16, 16], dilations: [1, 2, 4, 2, 1]}
optimizer: {name: adamw, lr: 2e-3, backbone_lr: 5e-4, weight_decay: 0.1}
trainer: {max_epochs: 24, check_val_every_n_epoch: 3, gradient_clip_val: 1, feature_cache: runs/features}
