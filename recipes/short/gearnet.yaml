# The network, loss, learning rates and head of `bsds500/gearnet-resnet18`, with the data and step
# count of `short/pidinet`.
extends: short/pidinet
detector:
  name: gearnet
  backbone: resnet18.a1_in1k
  freeze_norm: false
  output_stride: 32
  fine_level: false
loss: {name: cross_entropy, positive_weight: 6}
matched: {start: 0.6, weight: 0.25, dilations: [1, 2, 4, 2, 1]}
optimizer: {name: adamw, lr: 1e-3, backbone_lr: 7e-4, weight_decay: 0.02}
trainer: {gradient_clip_val: 1}
