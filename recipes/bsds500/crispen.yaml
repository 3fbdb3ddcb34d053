# Trains a MatchED head on an existing detector, in minutes on a CPU. Set init=CHECKPOINT. The
# detector is frozen, so its maps are computed once and only the head is trained.
init: null
freeze_detector: true
data:
  name: bsds500
  root: data/BSDS500
  train_on_val: true  # Published detectors were also trained on the validation split.
  val_images: 20
  crop: 128
  batch_size: 4
  augment: {flip: true, quarter_turns: true}
matched:
  start: 0
  dilations: [1, 2, 4, 2, 1]
  margin: 0  # With a margin, the head keeps a published detector's responses along the image border.
optimizer: {name: adam}
trainer: {max_steps: 4000, check_val_every_n_epoch: 14}
