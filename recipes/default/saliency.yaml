# The shipped `saliency` model: GearNet's cascade on a frozen DINOv2, trained on DUTS-TR.
task: saliency
detector:
  name: gearnet
  backbone: resnet18.a1_in1k
  foundation: vit_small_patch14_reg4_dinov2.lvd142m
  widths: [16, 24, 48, 64]
  freeze_norm: false
  margin: true
data:
  name: duts
  root: data/DUTS
  held_out:
    - {name: ecssd, root: data/ECSSD}
    - {name: sod, root: data/SOD, photos: data/BSDS500}
  val_images: 100
  crop: 308
  batch_size: 4
  augment: {flip: true, scale: [0.8, 1.1], colour: 0.3}
optimizer: {name: adamw, lr: 1e-3, backbone_lr: 2e-4, weight_decay: 0.05}
trainer: {max_steps: 1200, gradient_clip_val: 1}
