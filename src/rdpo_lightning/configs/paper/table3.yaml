# Table 3, for `rdpo study compare`. The paper gives no training settings, nor the shift that its rows used.
title: "Table 3: heuristic shifts"
conditions:
  toxicity_gpt2: tasks/toxicity_gpt2.yaml
  toxicity_llama: tasks/toxicity_llama.yaml
  imdb_gpt2: tasks/imdb_gpt2.yaml
methods:
  dpo: methods/dpo.yaml
  shift_constant: methods/shift_constant.yaml
  shift_length: methods/shift_length.yaml
  shift_rarity: methods/shift_rarity.yaml
seeds: [0, 1, 2]
