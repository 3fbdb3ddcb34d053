# Trains GearNet with and without the MatchED head, on the same data and seeds, on a CPU.
extends: short/gearnet
sweep:
  variants: {GearNet: {matched: null}, GearNet + head: {}}
  seeds: 3
