# The DPO stage of Tulu 3 8B. Its beta is large because each log-ratio is divided by its token count.
model:
  policy: allenai/Llama-3.1-Tulu-3-8B-SFT
  objective: {class_path: dpo, init_args: {length_normalized: true}}
  beta: 5
  learning_rate: 5.0e-7
  lr_scheduler: linear
  warmup_fraction: 0.1
data:
  path: allenai/llama-3.1-tulu-3-8b-preference-mixture
  val_fraction: 0
  batch_size: 128
  max_length: 2048
trainer:
  max_epochs: 1
