# Semantic edges of Cityscapes' 19 classes at half size, with a ResNet-50 and the MatchED head.
detector: {name: outline, backbone: resnet50.a1_in1k, widths: [64, 96, 128, 192, 256], context: 512}
loss: {name: cross_entropy, positive_weight: 6}
data:
  name: cityscapes
  root: data/cityscapes
  repeat: 8
  val_images: 100
  crop: 448
  batch_size: 8
  augment: {flip: true, scale: [0.75, 1.5], colour: 0.5}
matched: {start: 0.6, weight: 0.25, max_distance: 3, lr: 2e-3}
optimizer: {name: adamw, lr: 1e-3, backbone_lr: 2e-4, weight_decay: 0.05}
trainer: {max_steps: 40000, gradient_clip_val: 1}
