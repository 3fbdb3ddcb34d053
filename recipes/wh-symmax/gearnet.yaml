# GearNet for skeletons, on WH-SYMMAX.
extends: sk-large/gearnet
data: {name: wh_symmax, root: data/wh-symmax, repeat: 72}
