# GearNet's ablations for saliency: one encoder, side supervision, and Table II's patterns.
extends: paper/gearnet-saliency
sweep:
  variants:
    published: {}
    one encoder: {detector.encoders: [5]}
    side supervision: {detector.decoder: side_outputs}
    pattern 2: {detector.encoders: [3, 3]}
    pattern 3: {detector.encoders: [2, 2]}
    pattern 4: {detector.encoders: [4, 3]}
