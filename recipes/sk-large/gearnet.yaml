# GearNet for skeletons on SK-LARGE. The batch size and step count follow the paper, and the 24
# augmentations of each image are standard for this benchmark. The optimizer differs, and the
# MatchED head is an addition.
task: skeleton
detector: {name: gearnet, backbone: vgg16.tv_in1k}
data:
  name: sk_large
  root: data/SK-LARGE
  repeat: 24
  crop: 320
  batch_size: 10
  augment: {flip: true, quarter_turns: true, scale: [0.8, 1.2]}
matched: {start: 0.5, alpha: 25, max_distance: 4, dilations: [1, 2, 4, 2, 1]}
optimizer: {name: adamw, lr: 5e-4, backbone_lr: 5e-5, weight_decay: 1e-4}
trainer: {max_steps: 30000, gradient_clip_val: 1}
