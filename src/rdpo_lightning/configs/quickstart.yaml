# Trains a small model with the default method to answer factual questions and to abstain from unanswerable ones.
model:
  policy: HuggingFaceTB/SmolLM2-135M-Instruct
  lora:
    r: 8
  learning_rate: 1.0e-3
data:
  path: configs/quickstart.jsonl
  val_fraction: 0.25
  batch_size: 8
trainer:
  max_epochs: 1
  default_root_dir: runs/quickstart
