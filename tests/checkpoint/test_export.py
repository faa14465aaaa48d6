"""An export, from a run or from its checkpoint, loads with transformers and peft alone."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.estimator_inputs import save_encoder
from support.models import flatten_trainable_parameters, load_export, make_model, make_tokenizer, save_model
from support.scoring import compute_unpacked_logps, make_random_pairs
from support.training import make_trainer

from rdpo_lightning import (
    FeatureUncertainty,
    InputError,
    LabelNoise,
    Lora,
    PreferenceDataModule,
    RewardModule,
    Shuffled,
    export_checkpoint,
)
from rdpo_lightning.checkpoint.export import export_merged_adapter, export_run
from rdpo_lightning.checkpoint.feature_kappa import FeatureKappa
from rdpo_lightning.cli import main
from rdpo_lightning.data.packing import pack_completions
from rdpo_lightning.models.builder import ModelSpec


def assert_export_matches_module(export_directory, module):
    pairs = make_random_pairs()
    actual = compute_unpacked_logps(load_export(export_directory), pairs)
    torch.testing.assert_close(actual, module(pack_completions(pairs)).values, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("initial_model", ["untied", "tied", "adapter"])
@pytest.mark.parametrize("lora", [None, Lora()])
def test_export_reloads_to_same_logps(fit_module, policy, tmp_path, initial_model, lora):
    if initial_model == "tied":
        policy = save_model(tmp_path / "tied", "gpt2")
    elif initial_model == "adapter":
        policy = fit_module({"lora": Lora(r=2), "objective": "dpo"}, {"max_pairs": 8}).export_dir
    module = fit_module({"policy": policy, "lora": lora, "objective": "dpo"}, {"max_pairs": 8})
    assert module.export_dir.is_relative_to(tmp_path) and module.export_dir != policy
    assert_export_matches_module(module.export_dir, module)


def test_trained_model_still_generates(fit_module):
    model = fit_module({"lora": Lora()}).policy.model
    assert model.generate(torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)


@pytest.mark.parametrize(("lora", "merge"), [(None, False), (Lora(), False), (Lora(), True)])
def test_checkpoint_exports_to_same_logps(fit_module, tmp_path, lora, merge):
    module = fit_module({"lora": lora, "uncertainty": "features"}, trainer={"enable_checkpointing": True})
    main(["export", "--ckpt_path", ".", "--output", "out", "--merge", str(merge).lower()])
    output_directory = Path("out")
    assert_export_matches_module(output_directory, module)
    assert (output_directory / "adapter_config.json").exists() == (bool(lora) and not merge)
    for name in ("rdpo.json", "kappa.safetensors", "tokenizer.json"):
        assert (output_directory / name).read_bytes() == (module.export_dir / name).read_bytes()
    model_card = (output_directory / "README.md").read_text()
    assert "uncertainty: features(" in model_card
    assert str(tmp_path.parent) not in model_card
    with pytest.raises(InputError, match="already exists"):
        export_checkpoint(".", output_directory)


def test_export_accepts_moved_policy_and_rejects_other_model(policy, data_path):
    module = RewardModule(shutil.copytree(policy, "original"), Lora())
    make_trainer(".", enable_checkpointing=True).fit(module, PreferenceDataModule(data_path))
    Path("original").rename("moved")
    with pytest.raises(InputError, match="no such model directory"):
        export_checkpoint(".", "out")
    with pytest.raises(InputError, match="not the model"):
        export_checkpoint(".", "out", policy=save_model(Path("other"), seed=1))
    export_checkpoint(".", "out", policy="moved")
    expected = (module.export_dir / "model.safetensors").read_bytes()
    assert Path("out/model.safetensors").read_bytes() == expected


def save_bf16_model(directory, **config):
    make_model(**config).bfloat16().save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return directory


def read_files(directory):
    paths = filter(Path.is_file, Path(directory).rglob("*"))
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


@pytest.mark.parametrize("targets", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head", "q_proj"]])
def test_adapter_on_tied_layer_exports_merges_and_stacks_to_same_logps(fit_module, targets):
    base = save_bf16_model("tied", tie_word_embeddings=True)
    options = {"policy": base, "lora": Lora(targets=targets), "objective": "dpo", "learning_rate": 1e-2}
    module = fit_module(options, trainer={"max_steps": 2})
    pairs = make_random_pairs()
    expected = module(pack_completions(pairs)).values
    export_merged_adapter(module.export_dir, "merged", dtype="float32")
    for directory in (module.export_dir, "merged"):
        model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
        torch.testing.assert_close(compute_unpacked_logps(model, pairs), expected, atol=1e-4, rtol=1e-5)

    stacked = fit_module(
        {"policy": module.export_dir, "lora": Lora(), "objective": "dpo", "learning_rate": 1e-9},
        trainer={"max_steps": 1},
    )
    torch.testing.assert_close(stacked(pack_completions(pairs)).values, expected, atol=1e-4, rtol=1e-5)
    assert_export_matches_module(stacked.export_dir, stacked)
    split = stacked.data.splits["train"]
    expected_reference = module(pack_completions([split.get_example(0)])).values[0]
    torch.testing.assert_close(
        stacked.reference_scores["train"].logps[0], expected_reference, atol=1e-4, rtol=1e-5
    )


def test_shuffled_exports_source_kappa(fit_module):
    source = FeatureUncertainty()
    module = fit_module({"uncertainty": Shuffled(source)}, trainer={"max_steps": 1})
    module.trainer.save_checkpoint("last.ckpt")
    main(["export", "--ckpt_path", "last.ckpt", "--output", "out"])
    for directory in (module.export_dir, "out"):
        torch.testing.assert_close(vars(FeatureKappa.read(directory)), vars(source.model), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("learning_rate", "expected_dtype", "other_dtype"),
    [(1e-2, "bfloat16", "float32"), (1e-5, "float32", "bfloat16")],
)
def test_export_has_base_dtype_unless_it_rounds_update(
    fit_module, caplog, learning_rate, expected_dtype, other_dtype
):
    caplog.set_level(logging.INFO, "rdpo_lightning")
    options = {"policy": save_bf16_model("base"), "objective": "dpo", "learning_rate": learning_rate}
    module = fit_module(options, trainer={"max_steps": 2})
    assert f"The export is in {expected_dtype}" in caplog.text and "of the update's norm" in caplog.text
    module.trainer.save_checkpoint("last.ckpt")
    export_checkpoint("last.ckpt", "auto")
    main(["export", "--ckpt_path", "last.ckpt", "--output", "other", "--dtype", other_dtype])
    for directory, name in [
        (module.export_dir, expected_dtype),
        ("auto", expected_dtype),
        ("other", other_dtype),
    ]:
        dtype = getattr(torch, name)
        expected = {key: values.to(dtype) for key, values in module.policy.model.state_dict().items()}
        torch.testing.assert_close(load_file(f"{directory}/model.safetensors"), expected, atol=0, rtol=0)
        assert load_export(Path(directory)).dtype == dtype


def test_merged_adapter_export_equals_merged_checkpoint(fit_module, policy):
    Path("other.jinja").write_text(make_tokenizer().chat_template.replace("</s>", "<s>"))
    base = shutil.copytree(policy, "base")
    module = fit_module(
        {"policy": base, "lora": Lora(), "uncertainty": "features"},
        {"template": "chat", "chat_template": "other.jinja"},
        {"max_steps": 2},
    )
    module.trainer.save_checkpoint("last.ckpt")
    export_checkpoint("last.ckpt", "expected", merge=True)
    Path("base").rename("moved")
    main(["export", "--adapter", str(module.export_dir), "--output", "out", "--policy", "moved"])
    assert read_files("out") == read_files("expected")
    assert load_export(Path("out")).generation_config.eos_token_id == [1, 0]
    assert_export_matches_module(Path("out"), module)

    with pytest.raises(InputError, match="nothing to merge"):
        export_merged_adapter("out", "again")
    with pytest.raises(InputError, match="pass it as --adapter"):
        export_checkpoint(module.export_dir, "again")
    with pytest.raises(InputError, match="--dtype bfloat16 needs --merge true"):
        export_checkpoint("last.ckpt", "again", policy="moved", dtype="bfloat16")
    assert not Path("again").exists()


def test_adapter_merges_by_hub_name(fit_module, monkeypatch, tmp_path):
    module = fit_module({"lora": Lora(), "uncertainty": "features"}, trainer={"max_steps": 1})
    repository, commit = tmp_path / "hub/models--owner--adapter", "0" * 40
    shutil.copytree(module.export_dir, repository / "snapshots" / commit, ignore=shutil.ignore_patterns(".*"))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    export_merged_adapter("owner/adapter", "out")
    assert_export_matches_module(Path("out"), module)
    for name in ("rdpo.json", "kappa.safetensors", "chat_template.jinja"):
        assert Path("out", name).read_bytes() == (module.export_dir / name).read_bytes()


@pytest.mark.parametrize("lora", [None, Lora()])
def test_published_files_hold_no_local_path(fit_module, tmp_path, lora):
    uncertainty = LabelNoise(save_encoder("private-encoder"), FeatureUncertainty())
    options = {"policy": save_model("private-base"), "lora": lora, "uncertainty": uncertainty}
    directory = fit_module(options, trainer={"max_steps": 1}).export_dir
    files = {
        name: content for name, content in read_files(directory).items() if not name.startswith(".cache")
    }
    if lora:  # peft finds the base model by this field.
        config = json.loads(files["adapter_config.json"])
        assert config.pop("base_model_name_or_path") == str(tmp_path / "private-base")
        files["adapter_config.json"] = json.dumps(config).encode()
    for text in (str(tmp_path.parent), "private-"):
        assert [name for name, content in files.items() if text.encode() in content] == []


@pytest.mark.parametrize("lora", [None, Lora()])
def test_live_model_exports_other_values_without_reload_or_change(fit_module, monkeypatch, lora):
    module = fit_module({"lora": lora, "objective": "dpo"}, trainer={"max_steps": 1})
    state_dict = {name: values + 1 for name, values in module.state_dict().items()}
    arguments = (module.spec, module.build_run_record(), state_dict, 7)
    export_run(Path("reloaded"), *arguments, None)
    expected_parameters, expected_config = (
        flatten_trainable_parameters(module),
        module.policy.model.config.to_dict(),
    )
    monkeypatch.delattr(ModelSpec, "load_initial_model")
    export_run(Path("live"), *arguments, module.policy.model)
    assert read_files("live") == read_files("reloaded") != read_files(module.export_dir)
    assert "exported step: 7" in Path("live/README.md").read_text()
    assert torch.equal(flatten_trainable_parameters(module), expected_parameters)
    assert module.policy.model.config.to_dict() == expected_config
