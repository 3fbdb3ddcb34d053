# Trains PiDiNet with and without the MatchED head, on the same data and seeds, on a CPU.
extends: short/pidinet
sweep:
  variants: {PiDiNet: {matched: null}, PiDiNet + head: {}}
  seeds: 3
