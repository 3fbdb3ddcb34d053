# GearNet for edges on BSDS500 and PASCAL Context. The data, batch size, step count and test scales
# follow the paper. The optimizer differs, because the published SGD learning rate assumes Caffe's
# summed loss, and the MatchED head is an addition.
# To train without PASCAL, set data.extra=[]. To test at one scale, set predict.scales=[1].
detector: {name: gearnet, backbone: vgg16.tv_in1k}
data:
  name: bsds500
  root: data/BSDS500
  train_on_val: true
  repeat: 96
  extra: [{name: pascal, root: data/PASCAL}]
  crop: 320
  batch_size: 10
  augment: {flip: true, rotate: 180, scale: [0.5, 1.5]}
matched: {start: 0.5, alpha: 25, max_distance: 4}
optimizer: {name: adamw, lr: 5e-4, backbone_lr: 5e-5, weight_decay: 1e-4}
trainer: {max_steps: 30000, gradient_clip_val: 1}
predict: {scales: [0.5, 1, 1.5, 2]}
