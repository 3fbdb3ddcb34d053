# Fine-tunes the `default` model on your own images and labels, in minutes on a CPU. Set
# data.root=DIRECTORY.
init: default
data:
  name: folder
  root: data/mine
  repeat: 4
  val_images: 16
  crop: 256
  batch_size: 4
  augment: {flip: true, rotate: 15, scale: [0.8, 1.25], colour: 0.5}
matched: {start: 0, weight: 0.25, lr: 2e-3}
optimizer: {name: adamw, lr: 1e-3, backbone_lr: 2e-4, weight_decay: 0.05}
trainer: {max_steps: 600, check_val_every_n_epoch: 1, gradient_clip_val: 1}
