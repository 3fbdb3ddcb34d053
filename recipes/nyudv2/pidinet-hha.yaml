# `nyudv2/pidinet` on HHA-encoded depth images.
# For the "RGB-HHA" score, run: edgekit test RGB.ckpt --fuse HHA.ckpt
extends: nyudv2/pidinet
data: {modality: hha}
