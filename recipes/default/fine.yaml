# Stage 1 of the `fine` model: trained on BIPED with the version 2 labels, with the published
# matching settings for BIPED. Its lines prefer the axes, which `default/fine-rotated` corrects.
detector: {name: outline}
data:
  name: biped
  root: data/BIPEDv2
  held_out: [{name: uded, root: data/UDED}, {name: bsds500, root: data/BSDS500}]
  repeat: 18
  crop: 256
  batch_size: 4
  augment:
    flip: true
    rotate: 10
    scale: [0.85, 1.2]
    colour: 0.3
    blank: 0.01
    label_offset: [-0.5, 0.7]
    ignore_border: 4
matched:
  start: 0.62
  weight: 0.5
  alpha: 55
  max_distance: 11
  widths: [16, 16, 16, 16]
  dilations: [1, 2, 2, 1]
optimizer: {name: adamw, lr: 3e-3, backbone_lr: 1.5e-3, weight_decay: 0.05}
trainer: {max_epochs: 4, check_val_every_n_epoch: 2, gradient_clip_val: 1}
