# The GearNet paper's main saliency model, which is also trained on 2,500 images of HKU-IS.
extends: msra-b/gearnet
data:
  repeat: 2
  extra: [{name: hku_is, root: data/HKU-IS, repeat: 2}]
