# For English labels that favour a style: soft labels that set the style aside, and feature κ.
# Name the style with --model.uncertainty.features, such as '[length]', or with --model.uncertainty.patterns.
model:
  objective: dpo
  uncertainty:
    class_path: style
    init_args:
      source: {class_path: label_noise, init_args: {source: features, assumes_rater_noise: true}}
