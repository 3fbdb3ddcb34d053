# A tiny PiDiNet with the MatchED head on generated shapes. It needs no download and no GPU.
detector: {name: pidinet, size: tiny, light: true}
data:
  name: shapes
  crop: 64
  batch_size: 8
  augment: {flip: true, quarter_turns: true}
matched: {start: 0.5, max_distance: 2}
optimizer: {name: adam, lr: 1e-2}
trainer: {max_epochs: 10, check_val_every_n_epoch: 2}
