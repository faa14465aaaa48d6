"""Pairs that are sampled from a model and ranked by a classifier."""

import json
import random
from pathlib import Path

import pytest
import transformers
from support.models import VOCAB_SIZE, make_model, make_tokenizer
from support.rows import WORDS, write_rows
from support.training import make_trainer, tokenize_dataset

from rdpo_lightning import IMDBDataModule, InputError, PreferenceModule, Sampling, ToxicityDataModule
from rdpo_lightning.datamodules.sampled import SampledDataModule

DATA_PATH = Path("data.jsonl")


@pytest.mark.parametrize(
    ("data_class", "label"), [(IMDBDataModule, "POSITIVE"), (ToxicityDataModule, "toxic")]
)
def test_sampled_pairs_are_ranked_by_classifier_and_cached(policy, monkeypatch, data_class, label):
    config = make_model(id2label={0: "other", 1: label}, pad_token_id=1).config
    classifier, tokenizer = (
        transformers.LlamaForSequenceClassification(config).eval(),
        make_tokenizer(pad_token="</s>"),
    )
    classifier.save_pretrained("classifier")
    tokenizer.save_pretrained("classifier")
    texts = [" ".join(random.Random(row).choices(WORDS, k=4 + row)) for row in range(12)]
    path = write_rows(
        DATA_PATH,
        [{"Text": text} if data_class is IMDBDataModule else {"prompt": {"text": text}} for text in texts],
    )

    def build_data():
        return data_class(
            path, classifier="classifier", sampling=Sampling(prompts=10, new_tokens=5), val_fraction=0.3
        )

    module = PreferenceModule(policy, "dpo")
    make_trainer(".").fit(module, build_data())
    rows = [record for _, record in module.data.get_preference_source("train").read_records()]
    assert len(rows) == 10
    for row in rows:
        assert any(text.startswith(row["prompt"]) for text in texts)
        for response, score in zip(row["responses"], row["scores"], strict=True):
            text = row["prompt"] + response if data_class is IMDBDataModule else response
            probabilities = classifier(**tokenizer(text, return_tensors="pt")).logits.softmax(1)[0].tolist()
            assert score == pytest.approx(probabilities[data_class is IMDBDataModule], abs=1e-4)
    frame = module.data.frame()
    assert (frame.score_chosen > frame.score_rejected).all()

    monkeypatch.delattr(SampledDataModule, "_sample_records")
    tested = PreferenceModule(module.export_dir)
    make_trainer(".").test(tested, build_data())
    assert tested.report.rows == module.report.rows
    with pytest.raises(InputError, match="classifier's classes"):
        make_trainer(".").test(tested, data_class(path, classifier="classifier", label="happy"))


def test_trust_remote_code_reaches_classifier(policy, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    directory = Path("custom_classifier")
    config = transformers.BertConfig(
        vocab_size=VOCAB_SIZE, hidden_size=24, num_hidden_layers=1, id2label={0: "other", 1: "positive"}
    )
    transformers.BertForSequenceClassification(config).save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    (directory / "modeling_ranker.py").write_text(
        "import transformers\n"
        "class Config(transformers.BertConfig):\n    model_type = 'ranker'\n"
        "class Model(transformers.BertForSequenceClassification):\n    config_class = Config\n"
    )
    auto_map = {
        "AutoConfig": "modeling_ranker.Config",
        "AutoModelForSequenceClassification": "modeling_ranker.Model",
    }
    (directory / "config.json").write_text(
        json.dumps(config.to_dict() | {"model_type": "ranker", "auto_map": auto_map})
    )
    path = write_rows(DATA_PATH, [{"text": f"{word} cat runs"} for word in WORDS[:4]])
    options = {"path": path, "classifier": str(directory), "sampling": Sampling(new_tokens=3)}
    with pytest.raises(InputError, match="--model.trust_remote_code"):
        tokenize_dataset(policy, data_class=IMDBDataModule, **options)
    module = PreferenceModule(policy, trust_remote_code=True)
    assert len(tokenize_dataset(module, data_class=IMDBDataModule, **options).split) == 4
