# GearNet for saliency on MSRA-B and HKU-IS, as published. For the model that is trained on MSRA-B's
# 2,500 images only, set data.extra=[].
task: saliency
detector: {name: gearnet, backbone: vgg16.tv_in1k}
data:
  name: msra_b
  root: data/MSRA-B
  extra: [{name: hku_is, root: data/HKU-IS}]
  crop: null
  batch_size: 1
  augment: {flip: true}
optimizer: {name: sgd, lr: 5e-3, momentum: 0.9, weight_decay: 5e-4}
schedule: {decay: steps, warmup: 0, milestones: [0.66667]}  # after 8,000 steps
trainer: {max_steps: 12000, accumulate_grad_batches: 10}
