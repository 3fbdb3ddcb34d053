# MatchED's ablations, in minutes on a CPU: the published head on a frozen detector. Set
# init=CHECKPOINT.
extends: bsds500/crispen
data: {crop: 96, batch_size: 6, val_images: 4}
matched: {dilations: [1, 1, 1, 1, 1], margin: 2}
trainer: {max_steps: 1500, check_val_every_n_epoch: 30, feature_cache: runs/features}
sweep:
  variants:
    published: {}
    alpha 5: {matched.alpha: 5}
    max_distance 2: {matched.max_distance: 2}
    min_confidence .1: {matched.min_confidence: 0.1}
    min_confidence .3: {matched.min_confidence: 0.3}
    NYUDv2's: {matched.alpha: 20, matched.max_distance: 8}
