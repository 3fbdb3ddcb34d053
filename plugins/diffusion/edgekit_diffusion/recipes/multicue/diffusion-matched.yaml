# DiffusionEdge on Multicue's boundaries, stage 3 of 3: the MatchED head.
extends: multicue/diffusion
init: runs/multicue-diffusion/best.ckpt
freeze_detector: true
data: {repeat: 40}
matched: {start: 0, alpha: 55, max_distance: 11}
trainer: {max_steps: 3000}
