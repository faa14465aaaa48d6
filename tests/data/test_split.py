"""The tables of a tokenized split."""

import numpy as np
import pytest
import torch
from support.models import make_tokenizer
from support.records import make_ranked_rows
from support.tokenization import decode_sequence
from support.training import tokenize_dataset

from rdpo_lightning import PreferenceModule, RewardModule
from rdpo_lightning.data.loaders import collate_distinct_completions


def test_distinct_completions_holds_each_completion_of_prompt_once(policy):
    rows = make_ranked_rows(2)
    rows.append(rows[0] | {"responses": [" no" * 9, " hill"]})  # The prompt and one response are repeated.
    split, tokenizer = tokenize_dataset(policy, rows).split, make_tokenizer()
    distinct = split.distinct_completions
    texts = [decode_sequence(tokenizer, split.get_completion(index)) for index in distinct.table_indices]
    expected = {f"{row['prompt']}{response}</s>" for row in rows for response in row["responses"]}
    assert len(split) == 13 and len(texts) == 9 and set(texts) == expected
    for example_index, indices in enumerate(distinct.example_indices.tolist()):
        pair = split.get_example(example_index)
        assert [texts[index] for index in indices] == [decode_sequence(tokenizer, item) for item in pair]

    flipped = split.flip_labels(np.arange(len(split))).distinct_completions
    assert flipped.content_hash == distinct.content_hash
    assert torch.equal(flipped.example_indices, distinct.example_indices.flip(1))


@pytest.mark.parametrize("module_class", [PreferenceModule, RewardModule])
@pytest.mark.parametrize("shared_roles", [["system"], ["user", "assistant"]])
def test_padding_batch_is_scored_if_conversations_diverge_at_user_turn(policy, module_class, shared_roles):
    shared = [{"role": role, "content": "the cat"} for role in shared_roles]
    row = {
        column: [*shared, {"role": "user", "content": word}, {"role": "assistant", "content": "yes"}]
        for column, word in (("chosen", "river"), ("rejected", "hill"))
    }
    module = module_class(policy)
    module.configure_model()
    split = tokenize_dataset(module, [row]).split
    for batch in (split.collate([]), collate_distinct_completions(split, [])):
        values = module(batch).values
        assert values.isfinite().all() and values.requires_grad
