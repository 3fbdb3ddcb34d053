# DiffusionEdge on NYUDv2, stage 3 of 3: the MatchED head.
extends: nyudv2/diffusion
init: runs/nyudv2-diffusion/best.ckpt
freeze_detector: true
data: {repeat: 40}
matched: {start: 0, alpha: 20, max_distance: 8}
trainer: {max_steps: 3000}
