# Compares the MatchED head with loss functions that produce crisp edges without a head.
extends: paper/matched-bsds500
sweep:
  variants:
    head: {}
    dice: {matched: null, loss.name: dice, optimizer.weight_decay: 0}
    tracing: {matched: null, loss.name: tracing}
