# SAUGE's network and losses on DINOv2-small, with a small convolutional branch on the image.
# It trains in minutes on a CPU. On a GPU, increase data.crop, data.batch_size and trainer.max_steps.
detector: {name: sauge, foundation: dinov2-small}
data:
  name: bsds500
  root: data/BSDS500
  train_on_val: true
  crop: 192
  batch_size: 3
  repeat: 4
  val_images: 8
  augment: {flip: true, scale: [0.8, 1.25], colour: 0.3}
matched: {start: 0.5, weight: 0.25, dilations: [1, 2, 4, 2, 1]}
optimizer: {name: adamw, lr: 3e-3, weight_decay: 0.05}
trainer: {max_steps: 1000}
