# GearNet's ablations for edges: the number of encoders, Table VI's patterns, and the width.
extends: paper/gearnet-bsds500
sweep:
  variants:
    published: {}
    RCF: {detector.name: rcf}
    one encoder: {detector.encoders: [3]}
    three encoders: {detector.encoders: [3, 3, 3]}
    pattern 1: {detector.encoders: [3, 2]}
    pattern 2: {detector.encoders: [3, 1]}
    pattern 3: {detector.encoders: [4, 4]}
    width 21: {detector.widths: [21]}
    concatenation: {detector.merge: concat}
