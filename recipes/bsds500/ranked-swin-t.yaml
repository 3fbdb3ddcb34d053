# RankED with a Swin-T backbone and a narrow decoder. It trains in minutes on a CPU. Its learning
# rates are far above the published ones and require batch normalization, which the published
# decoder does not have.
extends: bsds500/ranked
detector:
  backbone: swin_tiny_patch4_window7_224.ms_in1k
  width: 64
  batch_norm: true
  drop_path: 0
  window: null
data:
  val_images: 8
  repeat: 4
  crop: 224
  batch_size: 3
  augment: {rotate: 15, scale: [0.8, 1.25], colour: 0.3}
# The detector's output stride is 4, so the head needs a larger receptive field.
matched: {start: 0.45, weight: 0.25, dilations: [1, 2, 4, 2, 1]}
optimizer: {lr: 1e-3, backbone_lr: 1e-4}
schedule: {decay: cosine, warmup: 0.05}
trainer: {max_steps: 750, gradient_clip_val: 1}
