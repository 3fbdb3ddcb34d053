# MatchED's main experiment: training with and without the head, on the same data and seeds.
extends: paper/matched-bsds500
sweep:
  variants: {no head: {matched: null}, head: {}}
  seeds: 3
