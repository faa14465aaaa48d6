"""Features from a small sentence encoder, which captures tone better than a small policy does."""

import functools
import math
from contextlib import ExitStack
from pathlib import Path

import torch
from numpy.typing import NDArray
from torch import Tensor
lazy from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.padding import iterate_padded_batches
from ..data.split import Split
from ..data.word_tokenizer import hash_tokenizer
from ..distributed.collectives import all_reduce_on_host
from ..distributed.device import DeviceContext
from ..errors import DivergedError, InputError, require
from ..models.fast_layers import install_forwards
from ..models.feature_writer import FeatureWriter
from ..models.features import PairFeatures
from ..models.loader import ModelLoader
from ..models.precision import Fp32Overrides
from ..models.shard_cache import ShardCache, Tensors
from ..reports.progress import Progress
from ..storage.cache import Cache

DEFAULT_ENCODER = "intfloat/e5-small-v2"
PROMPT_TOKENS = 32
MAX_TOKENS = 512
# The last layers are specialized for retrieval, and encode mostly the topic.
DEPTH_FRACTION = 0.6
COMPLETIONS_PER_SHARD = 4096


class TextEncoder:
    """Computes the mean of a middle layer's hidden states over the end of the prompt and the completion.

    Args:
        option: The name of `name` in error messages.
    """

    def __init__(self, name: str | Path, option: str, trust_remote_code: bool = False) -> None:
        try:
            self.loader = ModelLoader(name, trust_remote_code)
        except InputError as error:
            raise type(error)(f"{error}; to run without a sentence encoder, pass {option} null") from None
        config = self.loader.config
        is_usable = hasattr(config, "num_hidden_layers") and not config.is_encoder_decoder
        require(is_usable, f"{option} must be a text encoder like BERT, got a {config.model_type} model")

    def encode(
        self,
        split: Split,
        policy_tokenizer: PreTrainedTokenizerBase,
        cache: Cache,
        device_context: DeviceContext,
    ) -> PairFeatures:
        """Return the pairs' features, from the cache if possible. Every rank must call this."""
        distinct = split.distinct_completions
        key = [
            self.loader.get_revision(),
            distinct.content_hash,
            hash_tokenizer(policy_tokenizer),
            torch.__version__,
        ]
        settings = [
            PROMPT_TOKENS,
            MAX_TOKENS,
            DEPTH_FRACTION,
            device_context.dtype,
            device_context.device.type,
        ]
        directory = cache.get_entry("encoded", [key, settings]).path
        shards = ShardCache(directory, ["features"], "the sentence encoder's features", device_context.rank)
        writer = FeatureWriter(distinct.example_indices[:, :2], cache.directory, device_context.rank)
        count = len(distinct.table_indices)
        stack = ExitStack()

        @functools.cache
        def start_pass() -> tuple[PreTrainedModel, PreTrainedTokenizerBase, Progress]:
            model, tokenizer = self._load_model(device_context.device)
            progress = Progress(
                desc="Encoding", unit="completions", total=count, disable=device_context.is_quiet
            )
            return model, tokenizer, stack.enter_context(progress)

        def encode_shard(indices: range) -> Tensors:
            model, tokenizer, progress = start_pass()
            progress.update(indices.start - progress.n)  # Earlier shards may have been cached.
            texts = _decode_completions(split, distinct.table_indices[indices], policy_tokenizer)
            return {"features": self._encode_texts(texts, model, tokenizer, device_context, progress)}

        with stack:
            for start in range(0, count, COMPLETIONS_PER_SHARD):
                indices = range(start, min(start + COMPLETIONS_PER_SHARD, count))
                tensors = shards.load_or_compute(indices, functools.partial(encode_shard, indices))
                writer.write(start, tensors["features"])
        return writer.finish()

    def _load_model(self, device: torch.device) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        layer_count = math.floor(DEPTH_FRACTION * self.loader.config.num_hidden_layers) or 1
        model = self.loader.load_encoder(layer_count).to(device)
        install_forwards(model, Fp32Overrides())
        return model, self.loader.load_tokenizer()

    @torch.no_grad()
    def _encode_texts(
        self,
        texts: list[str],
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        device_context: DeviceContext,
        progress: Progress,
    ) -> Tensor:
        """Return [texts, hidden size] features. The ranks divide the batches, and each gets all results."""
        max_length = min(MAX_TOKENS, self.loader.max_positions, tokenizer.model_max_length)
        encoding = tokenizer(texts, truncation=True, max_length=max_length, split_special_tokens=True)
        batches = iterate_padded_batches(encoding["input_ids"], tokenizer.pad_token_id or 0, model.device)
        features = torch.zeros(len(texts), model.config.hidden_size)
        with device_context.autocast():
            for batch_index, (indices, input_ids, mask) in enumerate(batches):
                if batch_index % device_context.world_size == device_context.rank:
                    hidden_states = model(input_ids=input_ids, attention_mask=mask)[0].float()
                    features[indices] = ((hidden_states * mask[..., None]).sum(1) / mask.sum(1, True)).cpu()
                progress.update(len(indices))
        if not all_reduce_on_host(features).isfinite().all():
            raise DivergedError(f"the hidden states of {self.loader.name} are not finite")
        return features


def _decode_completions(
    split: Split, table_indices: NDArray, tokenizer: PreTrainedTokenizerBase
) -> list[str]:
    """Return each completion's text, after the end of its prompt."""
    sequences = [
        completion.prompt_ids[-PROMPT_TOKENS:].tolist() + completion.input_ids.tolist()
        for completion in map(split.get_completion, table_indices)
    ]
    return tokenizer.batch_decode(sequences, skip_special_tokens=True)
