# Compares methods with DPO on your data set. Pass --model.policy and --data.path.
title: Methods on my data
base:
  model: {objective: dpo, lora: {r: 8}}
  data: {val_fraction: 0.2}
methods:
  dpo:
  default: {model.objective: null}
  recommended: configs/recommended.yaml
  rdpo: {model.objective: rdpo}
  constant shift: {model.uncertainty: constant}
  dr_dpo: {model.objective: dr_dpo}
seeds: [0, 1, 2]
