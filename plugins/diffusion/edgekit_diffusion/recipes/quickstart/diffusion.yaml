# A tiny DiffusionEdge on generated shapes. It needs no download.
extends: quickstart
detector: {name: diffusion, backbone: null, widths: [16, 32], stride: 2, size: 48, steps: 3}
data: {crop: 48}
matched: {start: 0.75}
optimizer: {lr: 4e-3}
trainer: {max_epochs: 8, gradient_clip_val: 1}
