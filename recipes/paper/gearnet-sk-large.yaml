# GearNet for skeletons, as published. The paper does not specify its loss, so this recipe uses
# HED's, summed over pixels.
task: skeleton
detector: {name: gearnet, backbone: vgg16.tv_in1k}
loss: {name: balanced, negative_weight: 1, reduction: sum}
data:
  name: sk_large
  root: data/SK-LARGE
  train_on_val: true
  repeat: 24
  crop: null
  batch_size: 1
  augment: {flip: true, quarter_turns: true, scale: [0.8, 1.2]}
optimizer: {name: sgd, lr: 1e-6, momentum: 0.9, weight_decay: 2e-4}
schedule: {decay: steps, warmup: 0, milestones: [0.66667]}  # after 20,000 steps
trainer: {max_steps: 30000, accumulate_grad_batches: 10}
