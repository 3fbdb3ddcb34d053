# RankED with MatchED on BSDS500 only, on the published schedule with a batch size of 1. Differences
# from the paper: the backbone is pretrained with a window size of 7 instead of being resized from
# 12, images are RGB instead of BGR, and the 96 augmentations of each image are random.
detector: {name: ranked, backbone: swin_base_patch4_window7_224.ms_in22k}
loss: {name: rank_sort, delta: 0.1}
data:
  name: bsds500
  root: data/BSDS500
  train_on_val: true
  repeat: 96
  crop: 320
  batch_size: 1
  augment: {flip: true, rotate: 180, scale: [0.5, 1.5]}
matched: {start: 0.5, alpha: 25, max_distance: 4}
optimizer: {name: adamw, lr: 1e-6, weight_decay: 0.01}
schedule: {decay: linear, warmup: 0.006}  # 1,500 steps
trainer: {max_steps: 250000}
