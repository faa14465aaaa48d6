# For English labels that are known to be noisy: soft labels with a sentence encoder, and feature κ.
model:
  objective: dpo
  uncertainty: {class_path: label_noise, init_args: {source: features}}
