# Several nodes of eight GPUs, started by torchrun.sh or slurm.sh, which set trainer.num_nodes.
# Every rank writes its shard of a checkpoint, so the run directory must be on storage that all nodes share.
trainer:
  accelerator: cuda
  devices: 8
  strategy: fsdp2
  precision: bf16-mixed
