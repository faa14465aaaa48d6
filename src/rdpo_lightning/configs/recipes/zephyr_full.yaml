# The DPO stage of Zephyr 7B, with all parameters trained.
seed_everything: 42
model:
  policy: alignment-handbook/zephyr-7b-sft-full
  objective: dpo
  beta: 0.01
  learning_rate: 5.0e-7
  lr_scheduler: cosine
  warmup_fraction: 0.1
data:
  path: HuggingFaceH4/ultrafeedback_binarized
  val_fraction: 0.03
  batch_size: 128
  max_length: 1024
  max_prompt_length: 512
trainer:
  max_epochs: 1
  val_check_interval: 100
