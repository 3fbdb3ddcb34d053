# Stage 5, which produces the shipped `default` model: trains only the head from `default/refine`.
extends: default/crisp
init: runs/default-refine/best.ckpt
matched: {lr: 2e-3}
trainer: {max_steps: 2250, check_val_every_n_epoch: 50}
