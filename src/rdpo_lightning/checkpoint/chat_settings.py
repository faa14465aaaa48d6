"""An export's tokenizer, chat template and stop tokens, which match those used in training."""

import json
import logging
from copy import deepcopy
from pathlib import Path

from ..data.encoder import RowEncoder
from ..data.formatting import Formatting
from ..data.truncation import Limits
from ..models.adapters import merge_adapter, resize_vocabulary
from ..models.architecture import Model, get_vocab_size
from ..models.loader import REMOVED_BOS_KEY, ModelLoader
from ..models.quantization import dequantize_model
from .model_files import write_model_files

log = logging.getLogger(__name__)
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def copy_processor_files(loader: ModelLoader, directory: Path) -> None:
    """Copy the settings with which a multimodal model's processor prepares images, audio and video."""
    for file_name in _PROCESSOR_FILES:
        if path := loader.find_file(file_name) or (loader.base and loader.base.find_file(file_name)):
            config = json.loads(path.read_bytes())
            config.pop("chat_template", None)  # It would override the template of training.
            (directory / file_name).write_text(json.dumps(config, indent=2) + "\n")


def save_chat_settings(loader: ModelLoader, model: Model, formatting: Formatting, directory: Path) -> None:
    """Save the tokenizer with the training template, and add its end-of-turn tokens to `eos_token_id`."""
    tokenizer, base = loader.load_tokenizer(), loader.base or loader
    required_ids = []
    if formatting.applies_template:
        required_ids = RowEncoder(tokenizer, Limits(1), formatting).stop_token_ids or [tokenizer.eos_token_id]
    tokenizer.chat_template = formatting.get_export_template(tokenizer)
    tokenizer.save_pretrained(directory)
    generation_config = deepcopy(getattr(model, "generation_config", None))
    if generation_config is None or not formatting.applies_template:
        return
    stop_ids = generation_config.eos_token_id
    if not isinstance(stop_ids, list):
        stop_ids = [] if stop_ids is None else [stop_ids]
    missing_ids = [token_id for token_id in required_ids if token_id not in stop_ids]

    is_adapter = (directory / "adapter_config.json").exists()
    if is_adapter and (missing_ids or tokenizer.chat_template != base.load_tokenizer().chat_template):
        # Given a directory with an adapter alone, `pipeline` takes both settings from the base model.
        log.info("The export includes the base model, since its chat template or stop tokens differ.")
        base_model = merge_adapter(dequantize_model(base.load_causal_lm()))
        resize_vocabulary(base_model, get_vocab_size(model))
        write_model_files(directory, base_model, base_model.get_parameter, base_model.dtype)
    if missing_ids:
        generation_config.eos_token_id = stop_ids + missing_ids
        generation_config.save_pretrained(directory)


def save_reward_settings(loader: ModelLoader, formatting: Formatting, directory: Path) -> None:
    """Save a tokenizer and update config.json, so that transformers reads the token that training read."""
    tokenizer, pad_token_id = loader.load_tokenizer(), formatting.reward_pad_token_id
    if pad_token_id is None:  # Formats 1 to 3.
        pad_token_id = tokenizer.eos_token_id
    tokenizer.chat_template = formatting.get_export_template(tokenizer)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_token_id)
    # Padding on the left would shift the positions.
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    if formatting.applies_template and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]:
        # `pipeline` would add a start token to a text in which the template has written one.
        tokenizer.add_bos_token = False
        tokenizer.init_kwargs[REMOVED_BOS_KEY] = True
    tokenizer.save_pretrained(directory)

    config_path = directory / "config.json"
    config = json.loads(config_path.read_bytes())
    config["problem_type"] = "regression"  # Otherwise `pipeline` applies a sigmoid.
    config["pad_token_id"] = config.get("text_config", config)["pad_token_id"] = pad_token_id
    config_path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
