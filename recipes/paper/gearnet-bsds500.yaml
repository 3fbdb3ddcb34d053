# GearNet for edges, as published: SGD on ten whole images per step, no head, and four test scales.
# The paper specifies neither its loss nor per-layer learning rates. This recipe uses RCF's loss,
# whose scale suits the published learning rate.
detector: {name: gearnet, backbone: vgg16.tv_in1k}
loss: {name: balanced, negative_weight: 1.1, agreement: 0.5, reduction: sum}
data:
  name: hed_bsds
  root: data/HED-BSDS
  train_on_val: true
  val_images: 20
  extra: [{name: pascal, root: data/PASCAL}]
  crop: null
  batch_size: 1
  augment: {flip: false}
optimizer: {name: sgd, lr: 1e-6, momentum: 0.9, weight_decay: 2e-4}
schedule: {decay: steps, warmup: 0, milestones: [0.76667]}  # after 23,000 steps
trainer: {max_steps: 30000, accumulate_grad_batches: 10}
predict: {scales: [0.5, 1, 1.5, 2]}
