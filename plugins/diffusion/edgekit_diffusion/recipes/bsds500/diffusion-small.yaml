# A small DiffusionEdge that trains in minutes on a CPU.
# It samples in one step, so the head and the detector train jointly.
detector:
  name: diffusion
  backbone: resnet18.a1_in1k
  widths: [32, 32, 64, 64]
  size: 192
  steps: 1
  one_step_weight: 10
loss: {name: balanced}
data:
  name: bsds500
  root: data/BSDS500
  train_on_val: true
  crop: 192
  batch_size: 3
  repeat: 4
  val_images: 8
  augment: {flip: true, scale: [0.8, 1.25], colour: 0.3}
matched: {start: 0.6, weight: 0.25, dilations: [1, 2, 4, 2, 1]}
optimizer: {name: adamw, lr: 2e-3, backbone_lr: 5e-4, weight_decay: 0.05}
trainer: {max_steps: 800, gradient_clip_val: 1}
