# A small RankED with the MatchED head on generated shapes. It needs no download and no GPU. The
# backbone is a ResNet, because Swin converges too slowly from a random initialization.
detector:
  name: ranked
  backbone: test_resnet  # timm's smallest ResNet
  pretrained: false
  width: 16
  stride: 2
  batch_norm: true
  drop_path: 0
  window: 64
  overlap: 32
loss: {name: rank_sort, radius: 2}
data:
  name: shapes
  crop: 64
  batch_size: 8
  augment: {flip: true, quarter_turns: true}
matched: {start: 0.5, max_distance: 2}
optimizer: {name: adamw, lr: 3e-3}
trainer: {max_epochs: 4, check_val_every_n_epoch: 2}
