# A narrow SAUGE on a random frozen transformer and generated shapes. It needs no download.
extends: quickstart
detector: {name: sauge, foundation: random, width: 16, side_width: 4, detail_width: 8}
trainer: {max_epochs: 8}
