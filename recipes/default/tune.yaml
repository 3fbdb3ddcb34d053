# Stage 3 of the `default` model: trains the detector and the head from `default/crisp` jointly. The
# next stage is `default/refine`.
init: runs/default-crisp/best.ckpt
distill: {teacher: large, detector: {patch: 10}}
data:
  name: bsds500
  root: data/BSDS500
  train_on_val: 70
  held_out: [{name: biped, root: data/BIPEDv2}, {name: uded, root: data/UDED}]
  repeat: 2
  crop: 256
  batch_size: 4
  augment:
    flip: true
    rotate: 10
    scale: [0.85, 1.2]
    colour: 0.3
    blank: 0.02
    label_offset: [0.9, 0.45]  # Compensates for a downward bias in the teacher's maps.
    ignore_border: 3
matched: {start: 0, weight: 0.5, lr: 2e-3}
optimizer: {name: adamw, lr: 2e-4, backbone_lr: 5e-5, weight_decay: 0.05}
trainer: {max_epochs: 5, check_val_every_n_epoch: 5, gradient_clip_val: 1, feature_cache: runs/features}
