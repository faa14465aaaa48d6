"""The records that describe a run to an uncertainty estimator."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor
lazy from transformers import PreTrainedTokenizerBase

from ..data.examples import ExampleLabels
from ..data.formatting import Formatting
from ..data.rows import Row
from ..data.sampler import TrainBatchSampler
from ..data.split import Split
from ..distributed.device import DeviceContext
from ..distributed.parameters import TrainableModel
from ..models.features import PairFeatures
from ..models.scorer import Scorer
from ..storage.cache import Cache


@dataclass(frozen=True)
class LanguageModelContext:
    """The fields of a `TrainingContext` that exist only for a language model.

    Attributes:
        split: The tokenized training pairs.
        features: The reference's mean hidden states, if `needs_features` is set.
        read_rows: Returns the rows that `split` came from, as text, by index.
        trust_remote_code: Whether a model that an estimator loads may run custom code.
    """

    policy: Scorer
    trains_adapter: bool
    tokenizer: PreTrainedTokenizerBase
    cache: Cache
    split: Split
    features: PairFeatures | None
    formatting: Formatting
    read_rows: Callable[[], dict[int, Row]]
    trust_remote_code: bool = False

    def get_features(self) -> PairFeatures:
        if self.features is None:
            raise RuntimeError("context.features needs an estimator with needs_features = True, got False")
        return self.features


@dataclass(frozen=True)
class TrainingContext:
    """The argument of `Uncertainty.initialize`. Pairs are indexed as the rows of `data.frame()`.

    Attributes:
        labels: Each pair's row, completion lengths, weight, margin offset and votes.
        reference_logps: [pairs, 2] for the chosen and the rejected completion.
        sampler: The order of training, and its seed.
        get_model: Returns access to the trainable parameters.
    """

    labels: ExampleLabels
    reference_logps: Tensor
    beta: float
    sampler: TrainBatchSampler
    device_context: DeviceContext
    get_model: Callable[[], TrainableModel]
    language_model_context: LanguageModelContext | None = None

    @property
    def pair_count(self) -> int:
        return len(self.sampler.examples)

    @property
    def language_model(self) -> LanguageModelContext:
        assert self.language_model_context is not None
        return self.language_model_context

    @cached_property
    def features(self) -> Tensor:
        """[pairs, 2, hidden size], read into memory on first use. The estimator must set `needs_features`."""
        return self.language_model.get_features().to_tensor()
