# The DPO stage of SmolLM2-1.7B-Instruct.
seed_everything: 42
model:
  policy: HuggingFaceTB/SmolLM2-1.7B-sft-only
  objective: dpo
  beta: 0.5
  learning_rate: 1.0e-6
  lr_scheduler: cosine
  warmup_fraction: 0.1
data:
  path: HuggingFaceH4/ultrafeedback_binarized
  val_fraction: 0.03
  batch_size: 128
  max_length: 1024
  max_prompt_length: 512
trainer:
  max_epochs: 3
  val_check_interval: 100
