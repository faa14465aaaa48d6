"""The reference and its cache."""

import math
import shutil
from contextlib import nullcontext

import pytest
import torch
from support.models import CHAT_TEMPLATE, flatten_trainable_parameters, make_model, make_tokenizer, save_model
from support.rows import WORDS, write_rows
from support.scoring import compute_unpacked_logps
from support.training import make_trainer, tokenize_dataset

from rdpo_lightning import Corruption, Lora, PreferenceDataModule, PreferenceModule
from rdpo_lightning.data.sampler import TokenBudget
from rdpo_lightning.distributed.device import DeviceContext
from rdpo_lightning.models.loader import ModelLoader
from rdpo_lightning.models.reference import Reference
from rdpo_lightning.storage.cache import Cache

DPO = {"objective": "dpo"}


@pytest.fixture
def cache_misses(monkeypatch):
    """A list with one item for each time that a run needed the reference model."""
    misses, provide_reference = [], PreferenceModule.provide_reference

    def record_miss(module):
        misses.append(1)
        return provide_reference(module)

    monkeypatch.setattr(PreferenceModule, "provide_reference", record_miss)
    return misses


def test_cache_hit_equals_miss_across_training_options(fit_module, cache_misses, policy, tmp_path):
    data = {"val_fraction": 0.2, "token_budget": 90}
    fit_module(DPO | {"learning_rate": 1e-5, "lora": Lora()}, data | {"batch_size": 3}, seed=5)
    hit = fit_module(DPO | {"policy": shutil.copytree(policy, tmp_path / "moved")}, data)
    assert len(cache_misses) == 1
    assert len(list((tmp_path / "cache/rdpo_lightning").glob("reference-*"))) == 2
    miss = fit_module(DPO | {"cache_dir": tmp_path / "empty"}, data)
    assert len(cache_misses) == 2
    assert torch.equal(flatten_trainable_parameters(hit), flatten_trainable_parameters(miss))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("lora", [None, Lora()])
def test_policy_is_reused_only_while_equal_to_reference(fit_module, policy, tmp_path, precision, lora):
    def compute_reference_logps(cache_name, ckpt_path=None, **options):
        model = DPO | {"lora": lora, "cache_dir": tmp_path / cache_name} | options
        module = fit_module(model, {"max_pairs": 8}, {"precision": precision}, ckpt_path=ckpt_path)
        module.trainer.save_checkpoint("run.ckpt")
        return module.reference_scores["train"].logps

    expected = compute_reference_logps("loaded", reference=policy)
    assert torch.equal(compute_reference_logps("fresh"), expected)
    assert torch.equal(compute_reference_logps("resumed", "run.ckpt"), expected)


@pytest.mark.parametrize(
    "change", ["parameters", "config", "template", "max_length", "precision", "text", "corrupt_entry"]
)
def test_change_invalidates_cache(fit_module, cache_misses, tmp_path, change):
    directory, path = tmp_path / "model", tmp_path / "chat.jsonl"
    row = {"prompt": [{"role": "user", "content": "the cat"}], "chosen": "yes" + " cat" * 9, "rejected": "no"}
    model, data, trainer = DPO | {"policy": save_model(directory)}, {"path": write_rows(path, [row])}, {}
    fit_module(model, data, trainer)
    (scores_path,) = (tmp_path / "cache/rdpo_lightning").glob("reference-*/*/*.safetensors")
    {
        "parameters": lambda: save_model(directory, seed=1),
        "config": lambda: save_model(directory, rms_norm_eps=0.1),
        "template": lambda: make_tokenizer(chat_template="a" + CHAT_TEMPLATE).save_pretrained(directory),
        "max_length": lambda: data.update(max_length=20),
        "precision": lambda: trainer.update(precision="bf16-mixed"),
        "text": lambda: write_rows(path, [row | {"chosen": "thanks"}]),
        "corrupt_entry": lambda: scores_path.write_bytes(scores_path.read_bytes()[:-4] + bytes(4)),
    }[change]()
    fit_module(model, data, trainer)
    assert len(cache_misses) == 2


def test_enabling_tf32_invalidates_cache(fit_module, cache_misses):
    matmul = torch.backends.cuda.matmul
    original_precision = matmul.fp32_precision
    try:
        for precision in ("tf32", "none"):
            matmul.fp32_precision = precision
            fit_module(DPO)
    finally:
        matmul.fp32_precision = original_precision
    assert len(cache_misses) == 2


def test_flipped_labels_share_cache(fit_module, cache_misses):
    model = {"uncertainty": "features"}
    flipped_run = fit_module(model, {"corruption": Corruption(flip_rate=0.4)})
    clean_run = fit_module(model)
    assert len(cache_misses) == 1
    is_flipped = torch.tensor(flipped_run.data.splits["train"].examples["flipped"].tolist())
    assert is_flipped.any()
    scores = [run.reference_scores["train"] for run in (flipped_run, clean_run)]
    for flipped, clean in ([item.logps for item in scores], [item.features.to_tensor() for item in scores]):
        assert torch.equal(flipped[is_flipped], clean[is_flipped].flip(1))
        assert torch.equal(flipped[~is_flipped], clean[~is_flipped])


def test_unwritable_cache_does_not_stop_run(fit_module, data_path, caplog):
    assert fit_module(DPO | {"cache_dir": data_path}).export_dir.exists()
    assert "Cannot cache" in caplog.text


@pytest.mark.parametrize("lora", [None, Lora(r=2)])
def test_reference_of_adapter_export_is_initial_policy(fit_module, data_path, tmp_path, lora):
    first = fit_module(DPO | {"lora": Lora(), "learning_rate": 1e-2})
    batches = make_trainer(tmp_path).predict(first, PreferenceDataModule(data_path))
    expected = torch.tensor([[row["logp_chosen"], row["logp_rejected"]] for rows in batches for row in rows])

    second = fit_module(DPO | {"policy": first.export_dir, "lora": lora}, trainer={"max_steps": 1})
    torch.testing.assert_close(second.reference_scores["train"].logps, expected, atol=1e-3, rtol=0)
    assert second.trainer.callback_metrics["train/loss"].item() == pytest.approx(math.log(2), abs=1e-5)
    assert PreferenceModule(second.export_dir).metadata.reference == str(first.export_dir)


@pytest.mark.parametrize("token_budget", [16, 4096])
def test_ranked_responses_are_scored_once_each(policy, tmp_path, token_budget):
    prompt_count, response_count = 2, 6
    responses = [f" {word} near the river" for word in WORDS[:response_count]]
    rows = [
        {"prompt": f"{index}:", "responses": responses, "ranks": list(range(1, response_count + 1))}
        for index in range(prompt_count)
    ]
    split = tokenize_dataset(policy, rows).split
    assert len(split) == prompt_count * math.comb(response_count, 2)
    device_context = DeviceContext(torch.device("cpu"))
    reference, scorer = Reference.load(ModelLoader(policy), 64, device_context, Cache(tmp_path / "scores"))
    completion_counts = []
    scorer.register_forward_pre_hook(lambda _, inputs: completion_counts.append(inputs[0].completion_count))

    budget = TokenBudget(token_budget, token_budget)
    scores = reference.score_splits({"train": split}, device_context, budget, lambda: nullcontext(scorer))
    assert sum(completion_counts) == prompt_count * response_count
    # Packing deduplicates within a batch, so only the small budget shows deduplication across batches.
    assert (len(completion_counts) > prompt_count) == (token_budget == 16)
    with torch.no_grad():
        expected = compute_unpacked_logps(make_model(), list(map(split.get_example, range(len(split)))))
    torch.testing.assert_close(scores["train"].logps, expected, atol=1e-4, rtol=0)
