# DiffusionEdge, stage 2 of 3: the denoiser, with the published settings.
# To skip stage 1, add detector.codec=unshuffle init=null.
extends: bsds500/diffusion-codec
detector: {stage: denoiser}
init: runs/diffusion-codec/last.ckpt
optimizer: {lr: 5e-5, weight_decay: 1e-4, decay_biases: true}
schedule: {decay: linear, power: 0.96}
trainer: {max_steps: 100000, gradient_clip_val: 1, limit_val_batches: null}
