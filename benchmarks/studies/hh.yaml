# Real labels: HH's harmless-base test file, truncated to run on two CPU cores. Held-out labels are never flipped.
title: HH with flipped training labels
base:
  model: {policy: distilbert/distilgpt2, objective: dpo, lora: {r: 8, targets: [c_attn]}, learning_rate: 2.0e-3}
  data: {val_fraction: 0.3, split_seed: $seed, batch_size: 32, max_length: 72, max_prompt_length: 24}
  trainer: {enable_checkpointing: false, limit_val_batches: 0}
seeds: [0, 1, 2]
clean: clean
conditions:
  clean:
  random flips: {data.corruption: {flip_rate: 0.3, seed: $seed}}
methods:
  dpo:
  soft labels: {model: {objective: dpo, uncertainty: label_noise}}
  # The same as configs/recommended.yaml.
  recommended: {model.uncertainty: {class_path: label_noise, init_args: {source: features}}}
  rdpo: {model.objective: rdpo}
  chowdhury: {model.objective: {class_path: chowdhury, init_args: {epsilon: 0.2}}}
  dr_dpo: {model.objective: {class_path: dr_dpo, init_args: {temperature: 2.0}}}
