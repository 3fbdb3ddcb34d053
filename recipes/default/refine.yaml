# Stage 4 of the `default` model: self-distillation from the three-scale average of `default/tune`,
# with augmentation that teaches it to ignore scan borders. A longer run overfits the labels. The
# next stage is `default/polish`.
init: runs/default-tune/best.ckpt
distill: {teacher: runs/default-tune/best.ckpt, weight: 3, predict: {scales: [0.75, 1, 1.4]}}
data:
  name: bsds500
  root: data/BSDS500
  train_on_val: 70
  extra: [{name: photos, root: data/VOC2007/JPEGImages, limit: 1500}]
  held_out: [{name: biped, root: data/BIPEDv2}, {name: uded, root: data/UDED}]
  drop_leaks: true
  crop: 256
  batch_size: 4
  augment:
    flip: true
    rotate: 10
    scale: [0.85, 1.2]
    colour: 0.3
    blank: 0.01
    rim: 0.5
    label_offset: [0.75, 0.75]
    ignore_border: 3
matched: {start: 0, weight: 0.5, lr: 5e-4}
optimizer: {name: adamw, lr: 2e-4, backbone_lr: 5e-5, weight_decay: 0.05}
trainer: {max_epochs: 1, gradient_clip_val: 1, feature_cache: runs/features}
