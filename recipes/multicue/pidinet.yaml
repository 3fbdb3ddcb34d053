# PiDiNet with MatchED on Multicue's boundaries. Papers report the mean over three random splits;
# data.draw=1, 2 and 3 select edgekit's own. It uses 96 random crops of each image instead of the
# published fixed augmentations.
extends: bsds500/pidinet
data:
  name: multicue
  root: data/multicue
  kind: boundaries
  train_on_val: true
  repeat: 96
  augment: {scale: [0.5, 1]}
matched: {alpha: 55, max_distance: 11}  # as for BIPED, whose images have the same size
