"""`PreferenceDataModule`: its data loader, its optional columns, SFT rows and its cache."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.models import flatten_trainable_parameters, make_tokenizer, save_model
from support.records import make_ranked_rows
from support.rows import make_rows, write_rows
from support.tokenization import build_turns
from support.training import make_trainer, tokenize_dataset

from rdpo_lightning import Columns, InputError, PreferenceDataModule, PreferenceModule, SFTModule
from rdpo_lightning.data.dataset_writer import DatasetWriter
from rdpo_lightning.data.loaders import MicroBatch
from rdpo_lightning.data.packing import PackedBatch

DATA_PATH = Path("data.jsonl")
DPO_OPTIONS = {"objective": "dpo"}
SINGLE_COMPLETION_ROWS = {
    "completion": [{"prompt": f"Say {index}:", "completion": " yes"} for index in range(4)],
    "messages": [
        {"messages": build_turns(f"Say {index}", "yes", "please", "thanks", first_role="user")}
        for index in range(4)
    ],
}


def test_train_dataloader_yields_packed_tensors(policy, data_path):
    data = PreferenceDataModule(data_path, batch_size=8, token_budget=64, val_fraction=0)
    data.trainer = make_trainer(".")
    data.connect(PreferenceModule(policy).build_data_context(starts_new_run=True))
    data.setup("fit")
    loader, split = data.train_dataloader(), data.splits["train"]
    batches = list(loader)
    assert len(batches) == len(loader) > 3 and all(isinstance(batch, MicroBatch) for batch in batches)
    assert sorted(torch.cat([batch.indices for batch in batches]).tolist()) == list(range(23))
    for batch in batches:
        packed = batch.inputs
        if packed is None:
            assert not len(batch.indices)
            continue
        assert isinstance(packed, PackedBatch)
        tensors = [value for name, value in vars(packed).items() if name != "attention"]
        tensors += [
            packed.attention.cu_seqlens_q,
            packed.attention.cu_seqlens_k,
            packed.attention.key_indices,
        ]
        assert all(isinstance(value, torch.Tensor) for value in tensors)
        for index, completion_indices in zip(batch.indices.tolist(), packed.example_completions, strict=True):
            actual = [
                packed.target_ids[packed.target_completions == item].tolist() for item in completion_indices
            ]
            assert actual == [completion.scored_ids.tolist() for completion in split.get_example(index)]


def test_shared_completion_is_packed_once_in_rdpo_training(fit_module):
    module = fit_module(
        {"objective": "rdpo"},
        data={"path": write_rows(DATA_PATH, make_ranked_rows(4)), "batch_size": 12, "token_budget": 45},
        trainer={"max_epochs": 2},
    )
    assert len(module.uncertainty.kappa) == 24 and min(module.uncertainty.kappa.values()) > 0
    batches = [batch.inputs for batch in module.data.train_dataloader() if batch.inputs]
    tree_lengths = [lengths for batch in batches for lengths in batch.attention.tree_lengths]
    assert [lengths[1:] for lengths in tree_lengths] == [(9,) * 4] * 4


def test_weight_column_equals_repeated_pair(fit_module):
    rows = make_rows(3)
    weighted = [row | {"w": weight} for row, weight in zip(rows, [2, 1, 0], strict=True)]
    first = fit_module(
        DPO_OPTIONS,
        {"path": write_rows(DATA_PATH, weighted), "columns": Columns(weight="w"), "token_budget": 8},
    )
    second = fit_module(DPO_OPTIONS, {"path": write_rows(DATA_PATH, [rows[0], *rows[:2]])})
    norms = [module.trainer.callback_metrics["train/grad_norm"] for module in (first, second)]
    torch.testing.assert_close(*norms)
    torch.testing.assert_close(
        flatten_trainable_parameters(first), flatten_trainable_parameters(second), atol=2e-4, rtol=0
    )
    assert first.data.datasets["train"].dropped == {"zero weight": 1}


def test_margin_and_kappa_columns_shift_training_margin(fit_module):
    rows = [make_rows(1)[0] | {"m": 0.5, "k": [0.4, 0.1]}]
    metrics = fit_module(
        DPO_OPTIONS, {"path": write_rows(DATA_PATH, rows), "columns": Columns(margin="m", kappa="k")}
    ).trainer.callback_metrics
    assert metrics["train/loss"] == pytest.approx(np.log1p(np.exp(0.2)), abs=1e-4)


@pytest.mark.parametrize(
    ("column", "expected_prompt", "expected_scored_text"),
    [
        ("completion", "Say 0:", " yes</s>"),
        ("messages", "<s><turn>user\nSay 0</s>\n<turn>assistant\n", "yes</s>thanks</s>"),
    ],
)
def test_sft_trains_on_rows_without_rejected_column(policy, column, expected_prompt, expected_scored_text):
    module = SFTModule(policy)
    data = PreferenceDataModule(write_rows(DATA_PATH, SINGLE_COMPLETION_ROWS[column]), val_fraction=0.25)
    make_trainer(".").fit(module, data)
    assert module.global_step == 1 and module.trainer.callback_metrics["eval/loss"] > 0
    assert {name: len(split) for name, split in data.splits.items()} == {"train": 3, "val": 1}
    (completion,) = data.datasets["train"].split.get_example(0)
    assert module.tokenizer.decode(completion.prompt_ids) == expected_prompt
    assert module.tokenizer.decode(completion.scored_ids) == expected_scored_text


@pytest.mark.parametrize("column", SINGLE_COMPLETION_ROWS)
def test_preference_run_rejects_rows_without_rejected_column(policy, fit_module, column):
    path = write_rows(DATA_PATH, SINGLE_COMPLETION_ROWS[column])
    tokenize_dataset(SFTModule(policy), path=path)  # SFT's cache entries must not serve the preference run.
    with pytest.raises(
        InputError, match=f"line 1: needs the fields 'chosen' and 'rejected'.*'{column}'.*--model sft"
    ):
        fit_module(data={"path": path})


def test_cache_is_keyed_by_content_and_rebuilt_if_damaged(policy, tmp_path, monkeypatch):
    write_results, write = [], DatasetWriter.write
    monkeypatch.setattr(DatasetWriter, "write", lambda *args: write_results.append(write(*args)))

    def is_cache_miss(rows, policy=policy, **data_options):
        previous_write_count = len(write_results)
        split = tokenize_dataset(policy, rows, **data_options).split
        assert isinstance(split.token_ids.base, np.memmap) and len(split.get_example(-1)[0].prompt_ids)
        return len(write_results) > previous_write_count

    rows = make_rows(5)
    assert is_cache_miss(rows) and not is_cache_miss(rows, batch_size=3, val_fraction=0.5)
    (token_path,) = tmp_path.glob("cache/*/pairs-*/tokens")
    token_path.write_bytes(token_path.read_bytes()[:-4])
    assert is_cache_miss(rows) and not is_cache_miss(rows)
    other_policy = save_model(tmp_path / "other")
    assert not is_cache_miss(rows, other_policy)
    make_tokenizer(add_bos_token=True).save_pretrained(other_policy)
    assert is_cache_miss(rows, other_policy)
    assert is_cache_miss(rows[::-1])
    assert is_cache_miss(rows, max_length=20)
    assert is_cache_miss(rows, template="inst")
