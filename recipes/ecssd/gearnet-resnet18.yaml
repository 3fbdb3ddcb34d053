# A narrow GearNet with a ResNet-18 backbone, at an input scale of 0.6. It trains in minutes on a
# CPU. It is trained on ECSSD, so test it on another data set, such as SOD.
extends: msra-b/gearnet
detector:
  backbone: resnet18.a1_in1k
  widths: [16, 24, 32, 64, 64]
  output_stride: 32
  fine_level: false
  freeze_norm: false
data:
  name: ecssd
  root: data/ECSSD
  use_for: train
  repeat: 5
  crop: 224
  batch_size: 6
  augment: {rotate: 10, scale: [0.55, 0.85], colour: 0.5}
optimizer: {lr: 5e-4, backbone_lr: 5e-4, weight_decay: 0.02}
trainer: {max_steps: 1200}
predict: {scales: [0.6]}
