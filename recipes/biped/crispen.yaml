# Trains a MatchED head on an existing detector of fine edges, such as an imported LDC. Set
# init=CHECKPOINT. The detector is frozen, so its maps are computed once.
init: null
freeze_detector: true
data:
  name: biped
  root: data/BIPEDv2
  val_images: 3
  repeat: 160
  crop: 96
  batch_size: 4
  augment: {flip: true, quarter_turns: true}
matched:
  start: 0
  distance: euclidean
  max_distance: 4
  widths: [16, 16, 16, 16]
  dilations: [1, 2, 2, 1]
optimizer: {name: adam, lr: 5e-3}
trainer: {max_steps: 1500}
