# Fine-tunes the `default` model on Cityscapes' 19 classes, in minutes on a CPU.
extends: default/finetune
data:
  name: cityscapes
  root: data/cityscapes
  repeat: 8
  val_images: 8
  crop: 128
  augment: {rotate: 0, scale: [1, 1], colour: 0}
matched: {start: 0.6, max_distance: 2}
optimizer: {lr: 6e-3, backbone_lr: 6e-4}
trainer: {max_steps: 500}
