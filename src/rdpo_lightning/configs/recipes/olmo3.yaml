# The DPO stage of OLMo 3 7B Instruct.
model:
  policy: allenai/Olmo-3-7B-Instruct-SFT
  objective: {class_path: dpo, init_args: {length_normalized: true}}
  beta: 5
  learning_rate: 1.0e-6
  lr_scheduler: linear
  warmup_fraction: 0.1
data:
  path: allenai/Dolci-Instruct-DPO
  val_fraction: 0
  batch_size: 128
  max_length: 16384
trainer:
  max_epochs: 1
