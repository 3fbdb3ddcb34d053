# GearNet with a ResNet-18 backbone on BSDS500 only, tested at one scale. It trains in minutes on a
# CPU.
extends: bsds500/gearnet
detector: {backbone: resnet18.a1_in1k, freeze_norm: false, output_stride: 32, fine_level: false}
loss: {name: cross_entropy, positive_weight: 6}  # Also trains on low-agreement pixels.
data:
  extra: []
  val_images: 8
  repeat: 20
  crop: 192
  batch_size: 6
  augment: {rotate: 15, scale: [0.75, 1.33], colour: 0.5}
matched: {start: 0.6, weight: 0.25, dilations: [1, 2, 4, 2, 1]}
optimizer: {lr: 1e-3, backbone_lr: 7e-4, weight_decay: 0.02}
trainer: {max_steps: 1300}
predict: {scales: [1]}
