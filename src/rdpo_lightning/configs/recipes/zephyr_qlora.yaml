# The DPO stage of Zephyr 7B on one GPU: a new adapter on the 4-bit base model and its SFT adapter.
seed_everything: 42
model:
  policy: alignment-handbook/zephyr-7b-sft-qlora
  quantization: nf4
  lora: {r: 128, alpha: 128, dropout: 0.05, targets: all-linear}
  objective: dpo
  beta: 0.01
  learning_rate: 5.0e-6
  lr_scheduler: cosine
  warmup_fraction: 0.1
data:
  path: HuggingFaceH4/ultrafeedback_binarized
  val_fraction: 0.03
  batch_size: 16
  max_length: 1024
  max_prompt_length: 512
trainer:
  max_epochs: 1
  val_check_interval: 100
