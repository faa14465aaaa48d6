# Each fault in the labels, with DPO and with the method that is meant for it. Select runs with --conditions and --methods.
title: Remedies for flipped and biased sentiment labels
base: sentiment_task.yaml
seeds: [0, 1]
clean: clean
conditions:
  clean:
  random flips: {data.corruption: {flip_rate: 0.3, seed: $seed}}
  # A completion with a comma is preferred to one without, regardless of sentiment.
  comma bias: {data.corruption: {flip_rate: 1.0, flip_toward: ","}}
  # In half of the pairs that the completion with fewer characters wins, the longer one is preferred.
  length bias: {data.corruption: {flip_rate: 0.5, flip_where: fewer_characters, seed: $seed}}
methods:
  dpo:
  default: {model.objective: null}
  recommended: ../../configs/recommended.yaml
  recommended, rater noise:
    model: {objective: dpo, uncertainty: &soft_labels {class_path: label_noise, init_args: {source: features, assumes_rater_noise: true}}}
  style, commas: {model.uncertainty: {class_path: style, init_args: {patterns: [","]}}}
  style, length: {model.uncertainty: {class_path: style, init_args: {features: [length]}}}
  # These two equal configs/style.yaml.
  style, commas, soft labels:
    model.uncertainty: {class_path: style, init_args: {patterns: [","], source: *soft_labels}}
  style, length, soft labels:
    model.uncertainty: {class_path: style, init_args: {features: [length], source: *soft_labels}}
