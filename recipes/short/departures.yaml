# Reverts each of edgekit's differences from the official MatchED training in turn. Scores are
# computed on the validation split.
extends: short/gearnet
data: {report_split: val}
sweep:
  variants:
    ours: {}
    fixed beta: {matched.beta: 3.90625e-5}  # 1 / 160², because the detector's loss is a mean.
    shared schedule: {matched.schedule: shared}
    no dilation: {matched.dilations: [1, 1, 1, 1, 1]}
    half way: {matched.start: 0.5}
    no rescaling: {data.augment.scale: [1, 1]}
