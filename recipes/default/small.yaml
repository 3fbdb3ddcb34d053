# Stage 1 of the `default` model: trains the detector on BSDS500's labels and by distillation from
# `large`, on the same images and on unlabeled images from DUTS and PASCAL VOC. The next stage is
# `default/crisp`.
detector:
  name: outline
  backbone: convnext_atto.d2_in1k
  widths: [16, 32, 64, 96, 96]
  margin: false
  context: 384
  size_multiple: 16
distill: {teacher: large, weight: 3, detector: {patch: 10}}  # Larger patches halve the time.
data:
  name: bsds500
  root: data/BSDS500
  train_on_val: 70
  repeat: 2
  extra:
    - {name: photos, root: data/DUTS/DUTS-TR/DUTS-TR-Image, limit: 1300}
    - {name: photos, root: data/VOC2007/JPEGImages, limit: 500}
  held_out:
    - {name: biped, root: data/BIPEDv2}
    - {name: uded, root: data/UDED}
  drop_leaks: true
  crop: 256
  batch_size: 8
  augment:
    flip: true
    rotate: 15
    scale: [0.75, 1.35]
    colour: 0.5
    blank: 0.01
    label_offset: [0.9, 0.9]
    ignore_border: 3
optimizer: {name: adamw, lr: 3e-3, backbone_lr: 6e-4, weight_decay: 0.05}
trainer: {max_epochs: 20, check_val_every_n_epoch: 4, gradient_clip_val: 1, feature_cache: runs/features}
