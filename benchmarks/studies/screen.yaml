# Every method at its defaults, then one more setting for each of those that sentiment.yaml compares.
# sentiment.yaml does not use this seed.
title: "Sentiment: screening and tuning"
base: sentiment_task.yaml
seeds: [100]
conditions:
  30 in 100 flipped: {data.corruption: {flip_rate: 0.3, seed: $seed}}
  comma bias: {data.corruption: {flip_rate: 1.0, flip_toward: ","}}
  rare completions win: {data.corruption: {flip_rate: 1.0, flip_where: rare}}
methods:
  dpo:
  dpo, beta 0.3: {model.beta: 0.3}
  dr_dpo: {model.objective: dr_dpo}
  ropo: {model.objective: ropo}
  cdpo: {model.objective: cdpo}
  chowdhury: {model.objective: chowdhury}
  ipo: {model.objective: ipo}
  cal_dpo: {model.objective: cal_dpo}
  vpo: {model.objective: vpo}
  rdpo: {model.objective: rdpo}
  features: {model.uncertainty: features}
  ambiguity: {model.uncertainty: ambiguity}
  constant: {model.uncertainty: constant}
  shuffled: {model.uncertainty: shuffled}
  soft labels: {model: {objective: dpo, uncertainty: label_noise}}
  chowdhury, epsilon 0.2: {model.objective: {class_path: chowdhury, init_args: {epsilon: 0.2}}}
  dr_dpo, temperature 2: {model.objective: {class_path: dr_dpo, init_args: {temperature: 2.0}}}
  rdpo, alpha 1: {model.uncertainty: {class_path: gradient_variance, init_args: {alpha: 1.0}}}
  # The same as configs/recommended.yaml.
  recommended: {model.uncertainty: {class_path: label_noise, init_args: {source: features}}}
  # Two ablations, which are not used for model selection.
  dpo, beta 0.03: {model.beta: 0.03}
  soft labels, no encoder: {model.uncertainty: {class_path: label_noise, init_args: {encoder: null}}}
