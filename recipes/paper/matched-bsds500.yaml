# PiDiNet with MatchED on BSDS500 only, as published: HED's 28,800 augmented whole images, with 24
# images per optimizer step.
detector: {name: pidinet, size: base}
loss: {name: balanced, negative_weight: 1.3, agreement: 0.3, reduction: sum}
data:
  name: hed_bsds
  root: data/HED-BSDS
  train_on_val: true
  val_images: 20
  crop: null
  batch_size: 1
  augment: {flip: false}
matched:
  start: 0.57143  # After epoch 8, as in the official code: the first learning rate milestone.
  beta: 1
  schedule: shared
  skip_rescaled: true
  margin: 0
  alpha: 25  # The paper's value. The authors' code gives 5 for BSDS500.
  max_distance: 4
  min_confidence: 0.01
optimizer: {name: adam, lr: 5e-3, betas: [0.9, 0.99], weight_decay: 1e-4, decay_biases: true}
schedule: {decay: steps, warmup: 0, milestones: [0.57143, 0.85714]}  # after epochs 8 and 12
trainer: {max_epochs: 14, accumulate_grad_batches: 24}
