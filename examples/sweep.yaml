# A W&B sweep over recipe keys. Start it with `wandb sweep examples/sweep.yaml`.
method: bayes
metric: {name: val/crisp/ods, goal: maximize}
command: [edgekit, train, quickstart, data.report_split=val, "wandb={}", "${args_no_hyphens}"]
parameters:
  optimizer.lr: {distribution: log_uniform_values, min: 0.001, max: 0.03}
  matched.alpha: {values: [10, 25, 50]}
  matched.start: {values: [0.25, 0.5]}
