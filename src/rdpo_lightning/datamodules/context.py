"""What a DataModule needs to know about a model in order to tokenize for it."""

from dataclasses import dataclass, field

lazy from transformers import PreTrainedTokenizerBase

from ..checkpoint.metadata import TrainingMetadata
from ..data.trained_prompts import TrainedPrompts
from ..models.loader import ModelLoader
from ..objectives import ExtraColumn
from ..storage.cache import Cache


@dataclass(frozen=True)
class DataContext:
    """The argument of `PreferenceDataModule.connect`.

    Attributes:
        metadata: How the policy was trained, if it is an export or has been loaded from a checkpoint.
        starts_new_run: Whether the data is about to be trained on, rather than evaluated or resumed.
        is_chosen_only: Whether only the chosen completion is needed, as in SFT.
        trained_prompts: For each model that evaluation involves, by description, what it was trained on.
        reward_pad_token_id: For a reward model, the field of `Formatting` with this name.
        extra_columns: What the objective needs scored in addition to each pair's completions.
    """

    tokenizer: PreTrainedTokenizerBase
    model_loader: ModelLoader
    cache: Cache
    metadata: TrainingMetadata | None = None
    starts_new_run: bool = False
    is_chosen_only: bool = False
    trained_prompts: dict[str, TrainedPrompts] = field(default_factory=dict)
    reward_pad_token_id: int | None = None
    extra_columns: tuple[ExtraColumn, ...] = ()
