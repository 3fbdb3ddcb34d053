# MatchED's ablations of `alpha`, `max_distance` and `min_confidence`.
extends: paper/matched-bsds500
sweep:
  variants:
    published: {}
    alpha 5: {matched.alpha: 5}
    max_distance 2: {matched.max_distance: 2}
    min_confidence .1: {matched.min_confidence: 0.1}
    min_confidence .3: {matched.min_confidence: 0.3}
