# The shipped `skeleton` model: GearNet's cascade on a frozen DINOv2, trained on SYM-PASCAL. Each
# image has four fixed crops, whose DINOv2 features are cached in 4 GB of disk space.
task: skeleton
detector:
  name: gearnet
  backbone: mobilenetv4_conv_small.e2400_r224_in1k
  foundation: vit_small_patch14_reg4_dinov2.lvd142m
  widths: [16, 16, 48, 96]
  encoders: [5, 3]
  stem: 1
  decoder: top_down
  fine_level: false
  freeze_norm: false
loss: {name: cross_entropy, positive_weight: 20}
data:
  name: sym_pascal
  root: data/SYM-PASCAL
  crop: 336
  batch_size: 4
  augment: {flip: true, rotate: 10, scale: [0.7, 1.15], colour: 0.3, views: 4}
matched: {start: 0.72, weight: 0.1, lr: 3e-3, max_distance: 6, widths: [16, 16, 16, 16, 16], dilations: [1, 2, 4, 2, 1]}
optimizer: {name: adamw, lr: 1e-3, backbone_lr: 5e-4, weight_decay: 0.1}
trainer: {max_epochs: 12, check_val_every_n_epoch: 3, gradient_clip_val: 1, feature_cache: runs/features}
