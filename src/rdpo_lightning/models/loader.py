"""Finding and loading a model by hub name or directory.

transformers and peft are imported on first use, which keeps `rdpo --help` fast.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import xxhash
from safetensors import safe_open
lazy import transformers
lazy from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    logging,
)
lazy from transformers.utils import cached_file, find_adapter_config_file

from ..errors import InputError, require
from ..internals.transformers import find_optional_file
from ..storage.hashing import hash_file
from .adapters import load_adapter, merge_adapter
from .architecture import (
    Model,
    freeze_other_modalities,
    get_text_backbone,
    get_text_parameters,
    get_vocab_size,
    is_reward_model,
)
from .quantization import (
    QUANTIZATION_FILE,
    Quantization,
    check_quantization,
    convert_bitsandbytes_layers,
    get_quantized_load_options,
    get_stored_method,
    load_quantized,
)
from .text_only import extends_causal_lm

# In a reward model's tokenizer_config.json: the export has switched off the tokenizer's start token.
REMOVED_BOS_KEY = "rdpo_removed_bos_token"
_VALUES_IN_CPU_CACHE = 2**20
# A tokenizer may list these beyond the embedding, as Gemma-3 1B's does. Text is never encoded with them.
_UNUSED_TOKEN_NAMES = ("pad_token", "image_token", "audio_token", "video_token")
_SAFETENSORS_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}
# Small enough for the loss to start at ln 2, and large enough for the packing probe to see differences.
_REWARD_HEAD_SCALE = 1e-4


class CustomCodeError(InputError):
    """A model has custom code, and `trust_remote_code` is false."""


class ModelLoader:
    """A model, or an adapter on one, that can be loaded as often as needed, onto torch's default device.

    Args:
        base_name: For an adapter, the location of its base model, if not the one that its config names.
        quantization: How the (base) model is quantized when it is loaded. If None, as an adapter's export
            records.

    Attributes:
        base: For an adapter, the loader of its base model.
    """

    def __init__(
        self,
        name: str | Path,
        trust_remote_code: bool = False,
        base_name: str | None = None,
        quantization: Quantization | None = None,
    ) -> None:
        self.trust_remote_code = trust_remote_code
        directory = Path(name).expanduser()
        self.name = str(directory.resolve()) if directory.is_dir() else str(name)
        is_local_path = directory.is_absolute() or str(name).startswith(".") or len(directory.parts) > 2
        require(directory.is_dir() or not is_local_path, f"no such model directory: {name}")
        self.base: ModelLoader | None = None
        self.config: PreTrainedConfig
        with self._translate_errors():
            adapter_path = find_adapter_config_file(self.name)
            self.adapter_config = json.loads(Path(adapter_path).read_text()) if adapter_path else {}
            is_recorded_as_nf4 = adapter_path and self.find_file(QUANTIZATION_FILE)
            self.quantization = quantization or ("nf4" if is_recorded_as_nf4 else None)
            if adapter_path:
                self.base = ModelLoader(
                    base_name or self.adapter_config["base_model_name_or_path"],
                    trust_remote_code,
                    quantization=self.quantization,
                )
                self.config = self.base.config
            else:
                self.config = AutoConfig.from_pretrained(self.name, trust_remote_code=trust_remote_code)
                check_quantization(self.name, self.config, quantization)

    @property
    def max_positions(self) -> int:
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else sys.maxsize

    @property
    def is_classifier(self) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in self.config.architectures or [])

    def get_reward_pad_token_id(self, tokenizer: PreTrainedTokenizerBase) -> int:
        """Return the token that transformers skips when it finds the position of this model's reward."""
        pad_token_id = self.config.get_text_config().pad_token_id if self.is_classifier else None
        return tokenizer.eos_token_id if pad_token_id is None else pad_token_id

    def get_revision(self) -> list[object]:
        """Return what identifies the parameters without loading them."""
        base_revision = self.base.get_revision() if self.base else self.quantization
        if Path(self.name).is_dir():
            return [
                *(hash_file(path) for path in sorted(Path(self.name).iterdir()) if path.is_file()),
                base_revision,
            ]
        # The hub's cache has a directory for each commit.
        config_path = Path(cached_file(self.name, "adapter_config.json" if self.base else "config.json"))
        return [config_path.parent.name, base_revision]

    def read_dtype(self) -> torch.dtype:
        """Return the 16-bit dtype in which the (base) model is stored, or else float32."""
        if self.base:
            return self.base.read_dtype()
        dtypes = self._read_stored_dtypes() or {self.config.dtype}
        return next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in dtypes), torch.float32)

    def find_file(self, file_name: str) -> Path | None:
        """Return the local path of a file in the directory or the hub repository, if there is one."""
        with self._translate_errors():
            path = find_optional_file(self.name, file_name)
        return Path(path) if path else None

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        if self.base and not self.find_file("tokenizer_config.json"):
            return self.base.load_tokenizer()
        with self._translate_errors():
            # An adapter has no config.json, which transformers would look for.
            tokenizer = AutoTokenizer.from_pretrained(
                self.name, config=self.config, trust_remote_code=self.trust_remote_code
            )
        # Without its files, transformers builds a tokenizer that returns no tokens for any text.
        require(tokenizer("a", add_special_tokens=False)["input_ids"], f"{self.name} has no tokenizer files")
        if tokenizer.init_kwargs.pop(REMOVED_BOS_KEY, False):
            tokenizer.add_bos_token = True
        if not self.base:  # An adapter may extend the embedding, so it is checked once it is loaded.
            self._check_tokenizer_size(tokenizer, getattr(self.config.get_text_config(), "vocab_size", None))
        return tokenizer

    def load_causal_lm(self) -> Model:
        """Load in the checkpoint's dtype, memory-mapped. An adapter stays unmerged: bf16 would round it."""
        # With a tied head it would load, and score text with a backbone that was tuned for another task.
        require(not self.is_classifier, f"{self.name} is a classifier or reward model, not a language model")
        if not self.base:
            load = partial(
                self._load_pretrained, self._get_language_model_class(), "causal language model", "auto"
            )
            return freeze_other_modalities(load_quantized(load, self.quantization))
        with self._translate_errors():
            model = load_adapter(merge_adapter(self.base.load_causal_lm()), self.name)
        require(model.active_peft_config.peft_type == "LORA", f"{self.name} is not a LoRA adapter")
        if self.find_file("tokenizer_config.json"):
            self._check_tokenizer_size(self.load_tokenizer(), get_vocab_size(model))
        return freeze_other_modalities(model).eval()

    def load_classifier(self, dtype: torch.dtype | str = torch.float32) -> PreTrainedModel:
        require(not self.base, f"{self.name} is an adapter; a classifier must have it merged in")
        load = partial(
            self._load_pretrained, AutoModelForSequenceClassification, "sequence classifier", dtype
        )
        return load_quantized(load, self.quantization)

    def load_reward_model(self) -> PreTrainedModel:
        """Load a reward model, or a causal language model with a new head, in the checkpoint's dtype."""
        model = self.load_classifier("auto") if self.is_classifier else self._load_with_reward_head()
        require(
            is_reward_model(model) and model.config.num_labels == 1,
            f"{self.name} is not a causal language model, or a reward model made from one",
        )
        model.score.float()
        return freeze_other_modalities(model)

    def load_encoder(self, layer_count: int) -> PreTrainedModel:
        """Load the first layers of any text model, with no head, in fp32."""
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # It would list the parameters of the layers that are left out.
        try:
            model, missing_keys = self._call_from_pretrained(
                AutoModel, dtype=torch.float32, num_hidden_layers=layer_count
            )
        finally:
            logging.set_verbosity(verbosity)
        missing_keys = [name for name in missing_keys if "pooler" not in name]
        require(not missing_keys, f"{self.name} is not a complete encoder: it lacks {missing_keys[:3]}")
        return model

    def _check_tokenizer_size(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int | None) -> None:
        if not vocab_size:
            return
        extra_tokens = set(tokenizer.convert_ids_to_tokens(list(range(vocab_size, len(tokenizer)))))
        require(
            extra_tokens <= {getattr(tokenizer, name, None) for name in _UNUSED_TOKEN_NAMES},
            f"the tokenizer of {self.name} has {len(tokenizer)} tokens, but its embedding has {vocab_size} "
            "rows; call resize_token_embeddings(len(tokenizer)) on the model and save it",
        )

    def _get_language_model_class(self) -> type:
        """Return the class that a multimodal checkpoint names. The automatic one may have other keys."""
        config = self.config
        if config.is_encoder_decoder or config.get_text_config() is config or not config.architectures:
            return AutoModelForCausalLM
        named_class = getattr(transformers, config.architectures[0], AutoModelForCausalLM)
        is_usable = getattr(named_class, "config_class", None) is type(config) and named_class.can_generate()
        return named_class if is_usable else AutoModelForCausalLM

    def _load_with_reward_head(self) -> PreTrainedModel:
        language_model = merge_adapter(self.load_causal_lm())
        # Many multimodal architectures have no classifier, whereas their text backbones do.
        is_extended = extends_causal_lm(language_model)
        backbone = get_text_backbone(language_model) if is_extended else language_model.base_model
        config = (backbone if is_extended else language_model).config
        config.num_labels = 1
        try:
            with torch.device("meta"):
                model = AutoModelForSequenceClassification.from_config(
                    config, trust_remote_code=self.trust_remote_code
                )
        except ValueError as error:
            raise InputError(f"transformers has no reward model for {config.model_type}") from error
        setattr(model, model.base_model_prefix, backbone)
        if is_reward_model(model):
            generator = torch.Generator("cpu").manual_seed(0)
            weight = torch.randn(model.score.weight.shape, generator=generator, device="cpu")
            model.score.weight = torch.nn.Parameter(_REWARD_HEAD_SCALE * weight.to(language_model.device))
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        return model.eval()

    def _load_pretrained(
        self, auto_class: type, description: str, dtype: torch.dtype | str
    ) -> PreTrainedModel:
        # Only eager attention applies a softcap.
        has_softcap = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        model, missing_keys = self._call_from_pretrained(
            auto_class,
            dtype=dtype,
            attn_implementation="eager" if has_softcap else None,
            **get_quantized_load_options(self.config),
        )
        require(not missing_keys, f"{self.name} is not a complete {description}: it lacks {missing_keys[:3]}")
        if get_stored_method(self.config):  # Its scales are fp32, whatever the dtype of its parameters.
            convert_bitsandbytes_layers(model)
        elif model.dtype != torch.float32 and not self._restore_rounded_tensors(model):
            return self._load_pretrained(auto_class, description, torch.float32)
        for module in model.modules():
            if hasattr(module, "scalar_embed_scale"):  # Gemma rounds this constant to the parameters' dtype.
                module.embed_scale = torch.tensor(module.scalar_embed_scale)
        return model

    def _call_from_pretrained(
        self, model_class: type, **options: object
    ) -> tuple[PreTrainedModel, list[str]]:
        """Return the model and its missing keys. No hub kernel is loaded, whatever the config says."""
        defaults = {"use_kernels": False, "attn_implementation": None, "experts_implementation": None}
        # Some architectures and quantizers fetch their kernels regardless of `use_kernels`.
        with self._translate_errors(), patch.dict(os.environ, USE_HUB_KERNELS="NO"):
            model, loading_info = model_class.from_pretrained(  # type: ignore[attr-defined]
                self.name,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
                **defaults | options,
            )
        return model, sorted(loading_info["missing_keys"])

    def _restore_rounded_tensors(self, model: PreTrainedModel) -> bool:
        """Reread the tensors that are stored in another dtype than the model's, and return whether all were.

        Some mixtures of experts have a few fp32 tensors, for which loading in fp32 would double the experts.
        """
        dtype = model.dtype
        if dtype not in self._read_stored_dtypes():
            return False
        tensors = model.state_dict(keep_vars=True)
        for path in self._list_tensor_files():
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    stored = file.get_slice(key)
                    if _SAFETENSORS_DTYPES.get(stored.get_dtype(), dtype) == dtype:
                        continue
                    if key not in tensors or list(tensors[key].shape) != stored.get_shape():
                        return False  # transformers has renamed or converted it.
                    tensors[key].data = file.get_tensor(key).to(tensors[key].device, torch.float32)
        return True

    def _list_tensor_files(self) -> list[Path]:
        return list(Path(cached_file(self.name, "config.json")).parent.glob("model*.safetensors"))

    def _read_stored_dtypes(self) -> set[torch.dtype]:
        names = set()
        for path in self._list_tensor_files():
            with safe_open(path, "pt") as file:
                names |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
        return {_SAFETENSORS_DTYPES[name] for name in names & _SAFETENSORS_DTYPES.keys()}

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # The hub client, safetensors and transformers share no base class.
            if "trust_remote_code" in str(error):
                raise CustomCodeError(
                    f"cannot load the model {self.name!r}: it has custom code, "
                    "which runs only with --model.trust_remote_code true"
                ) from error
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"cannot load the model {self.name!r}: {cause}") from error


def hash_parameters(model: Model) -> str:
    """Hash a model's parameters as fp32 values, so that the result does not depend on their dtype.

    The hash covers what `AutoModelForCausalLM` loads, so a model has one hash under either of its classes.
    """
    hashed_parameters = get_text_parameters(model) if extends_causal_lm(model) else set(model.parameters())
    digest = xxhash.xxh3_128()
    is_pinned = model.device.type == "cuda"
    buffer = torch.empty(_VALUES_IN_CPU_CACHE, dtype=torch.float32, device="cpu", pin_memory=is_pinned)
    for _, parameter in sorted(model.named_parameters()):
        if parameter not in hashed_parameters:
            continue
        for chunk in parameter.detach().flatten().split(len(buffer)):
            digest.update(buffer[: len(chunk)].copy_(chunk).numpy().data)
    return digest.hexdigest()
