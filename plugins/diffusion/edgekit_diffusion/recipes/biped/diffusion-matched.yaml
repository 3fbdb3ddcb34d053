# DiffusionEdge on BIPED, stage 3 of 3: the MatchED head.
extends: biped/diffusion
init: runs/biped-diffusion/best.ckpt
freeze_detector: true
data: {repeat: 40}
matched: {start: 0, alpha: 55, max_distance: 11}
trainer: {max_steps: 3000}
