# GearNet for skeletons on WH-SYMMAX, as published.
extends: paper/gearnet-sk-large
data: {name: wh_symmax, root: data/wh-symmax, train_on_val: true, repeat: 24}
