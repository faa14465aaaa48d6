# The ablation of β, for `rdpo study compare`.
title: Robust DPO at three values of β
conditions:
  hh_pythia: tasks/hh_pythia.yaml
sft: stages/sft.yaml
methods:
  "0.1": [b2.yaml, methods/rdpo.yaml, beta/0.1.yaml]
  "0.3": [b2.yaml, methods/rdpo.yaml, beta/0.3.yaml]
  "0.5": [b2.yaml, methods/rdpo.yaml, beta/0.5.yaml]
baseline: "0.5"
seeds: [0, 1, 2]
checkpoints: 5
