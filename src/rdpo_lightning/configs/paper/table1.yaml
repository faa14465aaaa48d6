# Table 1, for `rdpo study compare`. Add `-c configs/paper/fsdp.yaml` for the paper's hardware settings.
title: "Table 1: HH and SHP"
conditions:
  hh_pythia: tasks/hh_pythia.yaml
  shp_llama: tasks/shp_llama.yaml
sft: stages/sft.yaml
methods:
  dpo: [b2.yaml, methods/dpo.yaml]
  ipo: [b2.yaml, methods/ipo.yaml]
  cal_dpo: [b2.yaml, methods/cal_dpo.yaml]
  vpo: [b2.yaml, methods/vpo.yaml]
  rdpo: [b2.yaml, methods/rdpo.yaml]
seeds: [0, 1, 2]
checkpoints: 5
