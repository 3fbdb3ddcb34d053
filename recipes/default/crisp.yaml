# Stage 2 of the `default` model: trains a head on the frozen detector from `default/small`. The
# next stage is `default/tune`.
extends: bsds500/crispen
init: runs/default-small/best.ckpt
data:
  train_on_val: 70
  held_out: [{name: biped, root: data/BIPEDv2}, {name: uded, root: data/UDED}]
  val_images: null
  crop: 96
  batch_size: 6
  augment: {label_offset: [1, 1], ignore_border: 3}
matched:
  widths: [16, 16, 16, 16, 16, 16, 16]
  dilations: [1, 1, 2, 4, 2, 1, 1]
  separable: true
  margin: 2
  lr: 1e-2
trainer: {max_steps: 5000, check_val_every_n_epoch: 56}
