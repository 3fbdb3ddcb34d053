# A narrow GearNet with a ResNet-18 backbone, for skeletons derived from the Weizmann horse masks.
# It trains in minutes on a CPU. The images are about twice the size of WH-SYMMAX's, so the matching
# distance is doubled.
extends: sk-large/gearnet
detector:
  backbone: resnet18.a1_in1k
  widths: [8, 16, 32, 64]
  output_stride: 32
  fine_level: false
  freeze_norm: false
loss: {name: cross_entropy, positive_weight: 15}  # Class balancing would saturate the ridges.
data:
  name: horses
  root: data/weizmann_horse_db
  val_images: 8
  repeat: 5
  crop: 352
  batch_size: 3
  augment: {quarter_turns: false, rotate: 15, scale: [0.75, 1.15], colour: 0.5}
matched:
  start: 0.65
  weight: 0.25
  alpha: 50
  max_distance: 8
  widths: [16, 16, 16, 16, 16]
  dilations: [1, 2, 4, 4, 1]
optimizer: {lr: 1e-3, backbone_lr: 1e-3, weight_decay: 0.02}
trainer: {max_steps: 1000}
