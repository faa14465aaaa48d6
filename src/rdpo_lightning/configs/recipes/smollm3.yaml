# The APO stage of SmolLM3 3B. As --model.policy, pass a directory with the it-SFT revision of
# HuggingFaceTB/SmolLM3-3B-checkpoints.
seed_everything: 42
model:
  objective: apo_zero
  beta: 0.05
  learning_rate: 1.0e-6
  lr_scheduler: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr_rate: 0.1}
  warmup_fraction: 0.1
data:
  mixture:
    - name: no_think
      path: HuggingFaceTB/smoltalk2
      subset: Preference
      split: llama_3.1_tulu_3_8b_preference_mixture_no_think
      fraction: 0.5
    - name: think
      path: HuggingFaceTB/smoltalk2
      subset: Preference
      split: tulu_3_8b_pref_mix_Qwen3_32B_Qwen3_0.6B_think
      fraction: 0.25
  val_fraction: 0
  batch_size: 32
  max_length: 24576
trainer:
  max_epochs: 1
  gradient_clip_val: 0.2
