# Stage 2, which produces the shipped `fine` model. BIPED's street scenes are mostly horizontal and
# vertical, so it rotates them by any angle. It also matches within 3 pixels instead of 11, since a
# wide radius rewards a dash in any direction.
init: runs/default-fine/best.ckpt
data:
  name: biped
  root: data/BIPEDv2
  held_out: [{name: uded, root: data/UDED}, {name: bsds500, root: data/BSDS500}]
  repeat: 18
  crop: 224
  batch_size: 4
  augment:
    flip: true
    rotate: 180
    scale: [0.85, 1.2]
    colour: 0.3
    blank: 0.01
    label_offset: [-0.5, 0.7]
    ignore_border: 4
matched: {start: 0, weight: 0.5, alpha: 25, max_distance: 3, distance: euclidean, lr: 3e-3}
optimizer: {name: adamw, lr: 1.5e-3, backbone_lr: 7e-4, weight_decay: 0.05}
trainer: {max_epochs: 3, gradient_clip_val: 1}
