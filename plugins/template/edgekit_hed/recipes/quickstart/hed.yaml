# A small HED on generated shapes. It needs no download.
extends: quickstart
detector: {name: hed, backbone: resnet10t, levels: 2, pretrained: false}
