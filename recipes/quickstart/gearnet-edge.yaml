# A small GearNet with the MatchED head on generated shapes. It needs no download and no GPU.
detector:
  name: gearnet
  backbone: test_resnet  # timm's smallest ResNet
  pretrained: false
data:
  name: shapes
  crop: 64
  batch_size: 8
  augment: {flip: true, quarter_turns: true}
matched: {start: 0.5, max_distance: 2}
optimizer: {name: adamw, lr: 3e-3}
trainer: {max_epochs: 4, check_val_every_n_epoch: 2, gradient_clip_val: 1}
