# Semantic edges of SBD's 20 classes, with the network and schedule of `cityscapes/outline`.
extends: cityscapes/outline
data: {name: sbd, root: data/benchmark_RELEASE, repeat: 3, val_images: 300, crop: 352}
matched: {max_distance: 4}
