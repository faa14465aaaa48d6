"""Measure the peak memory of training on one long pair on a CPU, with a tiny model. Linux only.

python benchmarks/long_row.py 16000
"""

import resource
import sys

import numpy as np
import transformers

from rdpo_lightning.data.packing import Completion, pack_completions
from rdpo_lightning.models.probe import probe_model
from rdpo_lightning.models.scorer import Scorer


def get_peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    config = transformers.LlamaConfig(
        vocab_size=384,
        hidden_size=32,
        intermediate_size=80,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=1,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    scorer = Scorer(model, "", probe_model(model))
    scorer.configure(is_packed=True)
    generator, token_count = np.random.default_rng(0), int(sys.argv[1])
    prompt_ids, *completions = (
        generator.integers(3, 384, token_count // divisor, np.int32) for divisor in (2, 4, 4)
    )
    initial_gigabytes = get_peak_gigabytes()
    batch = pack_completions([[Completion.from_marked_ids(prompt_ids, ids) for ids in completions]])
    scorer(batch).get_values().sum().backward()
    print(f"{token_count} tokens add {get_peak_gigabytes() - initial_gigabytes:.2f} GB")


if __name__ == "__main__":
    main()
