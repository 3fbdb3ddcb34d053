# RankED with MatchED on NYUDv2's RGB images. With one annotator all positive pixels have the same
# certainty, so the loss has no sorting term.
extends: bsds500/ranked
loss: {name: ap, delta: 0.4}
data:
  name: nyudv2
  root: data/NYUD
  train_on_val: true
  repeat: 24
  augment: {quarter_turns: true, rotate: 0}
matched: {alpha: 20, max_distance: 8}
optimizer: {lr: 1e-5}
schedule: {warmup: 0.0075}  # 1,500 steps
trainer: {max_steps: 200000}
