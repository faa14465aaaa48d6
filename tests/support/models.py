"""Tiny random models and a tokenizer for them."""

import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from .rows import WORDS

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
VOCAB_SIZE = 384
TINY_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
LONGROPE_CONFIG = {
    "max_position_embeddings": 128,
    "original_max_position_embeddings": 16,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
}
# Each model type, with the config that enables what is particular to it.
PACKABLE_CONFIGS = {
    "gpt2": {},
    "gpt_neox": {},
    "llama": {},
    "qwen2": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {
        "sliding_window": 5,
        "head_dim": 8,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
    },
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.25},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5, "head_dim": 8},
}
UNPACKABLE_CONFIGS = {
    "bloom": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "mpt": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "phi3": LONGROPE_CONFIG,
}


def make_tokenizer(**options):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<s>", "</s>", "<turn>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS * 2), *WORDS, "user", "assistant"], trainer)
    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE} | options
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def make_model(model_type="llama", seed=0, **config_overrides):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **TINY_CONFIG | config_overrides)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save_model(directory, *args, **kwargs):
    """Save `make_model(*args, **kwargs)` with a tokenizer, and return the directory's name."""
    make_model(*args, **kwargs).save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return str(directory)


def load_export(directory):
    """Load an export with transformers and peft alone."""
    if (directory / "adapter_config.json").exists():
        return peft.AutoPeftModelForCausalLM.from_pretrained(directory)
    return transformers.AutoModelForCausalLM.from_pretrained(directory)


def flatten_trainable_parameters(module):
    return torch.cat(
        [parameter.detach().flatten() for parameter in module.parameters() if parameter.requires_grad]
    )
