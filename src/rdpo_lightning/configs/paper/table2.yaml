# Table 2, for `rdpo study compare`.
title: "Table 2: weighted DPO"
conditions:
  hh_qwen: [tasks/hh_qwen.yaml, b3.yaml]
methods:
  dpo: methods/dpo.yaml
  weighted_1: methods/weighted_1.yaml
  weighted_3: methods/weighted_3.yaml
seeds: [0, 1, 2]
