# GearNet's ablations for skeletons: the number of encoders, their connections, and the widths.
extends: paper/gearnet-sk-large
sweep:
  variants:
    published: {}
    one encoder: {detector.encoders: [3]}
    first reach 2: {detector.encoders: [2, 3]}
    second reach 2: {detector.encoders: [3, 2]}
    quarter width: {detector.widths: [8, 16, 32, 64]}
    half width: {detector.widths: [16, 32, 64, 128]}
    double width: {detector.widths: [64, 128, 256, 512]}
