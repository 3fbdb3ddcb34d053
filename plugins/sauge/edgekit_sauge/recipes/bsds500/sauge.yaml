# SAUGE on SAM ViT-B with the published settings: 3 whole images on each of 4 GPUs.
# On one GPU, add trainer.accumulate_grad_batches=4.
detector: {name: sauge, foundation: sam-vit-base}
data:
  name: bsds500
  root: data/BSDS500
  train_on_val: true
  crop: 481  # Fits a whole image, so that SAM's input has the same scale as in prediction.
  batch_size: 3
  repeat: 32  # Matches the epoch length of a data set with stored flips and rotations.
  augment: {flip: true, quarter_turns: true}
# The head is attached early, while the detector's learning rate is still significant.
matched: {start: 0.15}
optimizer: {name: adam, lr: 1e-4, weight_decay: 5e-4, decay_biases: true}
schedule: {decay: steps, warmup: 0, milestones: [0.15, 0.3, 0.45, 0.6, 0.75, 0.9]}
trainer: {max_epochs: 20}
