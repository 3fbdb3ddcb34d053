# Fine-tunes DINOv2 as a teacher for distillation into your own small model.
detector:
  name: outline
  foundation: vit_small_patch14_dinov2.lvd142m
  widths: [32, 48, 96, 64]
data:
  name: bsds500
  root: data/BSDS500
  train_on_val: true
  val_images: 4
  crop: 224
  batch_size: 4
  augment: {flip: true, rotate: 10, scale: [0.8, 1.25], colour: 0.3, blank: 0.02}
optimizer: {name: adamw, lr: 1.5e-3, backbone_lr: 4e-5, weight_decay: 0.05}
trainer: {max_steps: 1600, check_val_every_n_epoch: 8, gradient_clip_val: 1}
predict: {scales: [0.7, 1, 1.4]}  # The student learns the multi-scale average.
