# `nyudv2/ranked` on HHA-encoded depth images.
# For the "RGB-HHA" score, run: edgekit test RGB.ckpt --fuse HHA.ckpt
extends: nyudv2/ranked
data: {modality: hha}
