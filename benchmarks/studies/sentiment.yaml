# The best-scoring methods, each at the better of its two settings in screen.yaml, and soft labels at both.
title: Sentiment continuations with imperfect labels
base: sentiment_task.yaml
seeds: [0, 1, 2, 3, 4]
clean: clean
conditions:
  clean:
  random flips: {data.corruption: {flip_rate: 0.3, seed: $seed}}
  # A completion with a comma is preferred to one without, regardless of sentiment.
  comma bias: {data.corruption: {flip_rate: 1.0, flip_toward: ","}}
  # Labels are flipped toward the 20% of completions with the lowest token frequencies.
  rare completions win: {data.corruption: {flip_rate: 1.0, flip_where: rare}}
methods:
  dpo:
  soft labels: {model: {objective: dpo, uncertainty: label_noise}}
  recommended: {model.uncertainty: {class_path: label_noise, init_args: {source: features}}}
  rdpo: {model.objective: rdpo}
  chowdhury: {model.objective: {class_path: chowdhury, init_args: {epsilon: 0.2}}}
  dr_dpo: {model.objective: {class_path: dr_dpo, init_args: {temperature: 2.0}}}
