# GearNet for saliency on MSRA-B's 2,500 training images. The batch size and step count follow the
# paper, and the optimizer differs. To apply the paper's CRF, set predict.crf=true.
task: saliency
detector: {name: gearnet, backbone: vgg16.tv_in1k}
data:
  name: msra_b
  root: data/MSRA-B
  repeat: 4
  crop: 320
  batch_size: 10
  augment: {flip: true}
optimizer: {name: adamw, lr: 5e-4, backbone_lr: 5e-5, weight_decay: 1e-4}
trainer: {max_steps: 12000, gradient_clip_val: 1}
