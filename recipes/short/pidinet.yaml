# A version of `bsds500/pidinet` that trains in minutes on a CPU: a narrower network, 1,500 steps
# with small batches, and a held-out validation split.
extends: bsds500/pidinet
detector: {size: small}
data:
  train_on_val: false
  repeat: 30
  crop: 160
  batch_size: 4
  augment: {rotate: 15, scale: [0.75, 1.33]}
schedule: {decay: cosine, warmup: 0.05, milestones: []}
trainer: {max_epochs: 1}
