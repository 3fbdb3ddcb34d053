# DiffusionEdge, stage 3 of 3: the MatchED head, on the frozen detector's sampled maps.
extends: bsds500/diffusion
init: runs/diffusion/best.ckpt
freeze_detector: true
data: {repeat: 40}
matched: {start: 0}
trainer: {max_steps: 3000}
