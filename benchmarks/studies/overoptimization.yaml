# The paper's claim that pessimism prevents over-optimization: few clean pairs, trained on for many epochs.
title: Over-optimization on 200 sentiment pairs
base:
  - sentiment_task.yaml
  - {data.max_pairs: 200, data.batch_size: 20, trainer.max_epochs: 8, model.judging.samples: 2}
seeds: [0, 1, 2]
methods:
  dpo:
  feature κ, multiplier 10: {model.uncertainty: {class_path: features, init_args: {multiplier: 10}}}
  feature κ: {model.uncertainty: features}
