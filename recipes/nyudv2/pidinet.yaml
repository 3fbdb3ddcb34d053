# PiDiNet with MatchED on NYUDv2's RGB images. It uses 24 random crops of each image instead of the
# published 24 fixed augmentations.
extends: bsds500/pidinet
loss: {name: balanced, negative_weight: 1.3, reduction: sum}
data:
  name: nyudv2
  root: data/NYUD
  train_on_val: true
  repeat: 24
  augment: {quarter_turns: true, rotate: 0, scale: [0.5, 1]}
matched: {alpha: 20, max_distance: 8}
