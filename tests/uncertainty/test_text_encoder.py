"""Features from a sentence encoder."""

import numpy as np
import torch
import transformers
from support.estimator_inputs import save_encoder
from support.rows import make_rows
from support.training import tokenize_dataset

from rdpo_lightning import PreferenceModule
from rdpo_lightning.distributed.device import DeviceContext
from rdpo_lightning.uncertainty.text_encoder import TextEncoder


def test_features_match_unbatched_pass_and_flipped_labels_hit_cache(policy, tmp_path, monkeypatch):
    encoder, module, rows = save_encoder(tmp_path / "encoder"), PreferenceModule(policy), make_rows(9)

    def encode_split(split):
        device_context = DeviceContext(torch.device("cpu"))
        features = TextEncoder(encoder, "--encoder").encode(
            split, module.tokenizer, module.cache, device_context
        )
        return features.to_tensor()

    monkeypatch.setattr("rdpo_lightning.uncertainty.text_encoder.COMPLETIONS_PER_SHARD", 5)
    split = tokenize_dataset(module, rows).split
    features = encode_split(split)
    model = transformers.AutoModel.from_pretrained(encoder)
    for row, pair_features in zip(rows, features, strict=True):
        input_ids = torch.tensor([module.tokenizer(row["prompt"] + row["rejected"]).input_ids])
        hidden_states = model(input_ids, output_hidden_states=True).hidden_states[1][0]
        torch.testing.assert_close(pair_features[1], hidden_states.mean(0), atol=1e-5, rtol=0)

    monkeypatch.delattr(TextEncoder, "_load_model")
    assert torch.equal(encode_split(split.flip_labels(np.array([4])))[4], features[4].flip(0))
