"""A tiny random model of each current family, as the class in which the family is released."""

from copy import deepcopy
from typing import NamedTuple

import torch
import transformers

from .models import LONGROPE_CONFIG, TINY_CONFIG, make_tokenizer


class Family(NamedTuple):
    """`text_config` overrides `TINY_CONFIG`. `other_configs` has a multimodal model's remaining fields."""

    class_name: str
    text_config: dict
    other_configs: dict | None = None
    is_packed: bool = True


_SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
FAMILIES = {
    "Llama": Family("LlamaForCausalLM", {}),
    "Qwen3": Family("Qwen3ForCausalLM", {"head_dim": 8}),
    "Qwen3-MoE": Family("Qwen3MoeForCausalLM", _EXPERTS | {"num_experts": 4}),
    "Qwen3.5": Family(
        "Qwen3_5ForConditionalGeneration",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "head_dim": 16,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        },
        {
            "vision_config": {
                "depth": 1,
                "hidden_size": 16,
                "intermediate_size": 16,
                "num_heads": 2,
                "out_hidden_size": 32,
                "patch_size": 2,
                "num_position_embeddings": 4,
            }
        },
        is_packed=False,
    ),
    "Gemma-3": Family(
        "Gemma3ForConditionalGeneration",
        _SLIDING,
        {"vision_config": _VISION | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4},
    ),
    "Gemma-4": Family(
        "Gemma4ForConditionalGeneration",
        _SLIDING
        | {
            "num_hidden_layers": 4,
            "layer_types": 2 * _SLIDING["layer_types"],
            "num_kv_shared_layers": 2,
            "global_head_dim": 16,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": TINY_CONFIG["vocab_size"],
            "final_logit_softcapping": 5.0,
            "pad_token_id": 1,
        },
        {"vision_config": _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}},
    ),
    "Mistral-3": Family(
        "Mistral3ForConditionalGeneration",
        {"model_type": "mistral", "head_dim": 8},
        {"vision_config": _VISION | {"model_type": "pixtral", "image_size": 8, "patch_size": 4}},
    ),
    # Phi-4-mini has LongRoPE, with a threshold that ordinary pairs stay below.
    "Phi-4": Family(
        "Phi3ForCausalLM",
        LONGROPE_CONFIG | {"max_position_embeddings": 8192, "original_max_position_embeddings": 4096},
    ),
    "GPT-OSS": Family("GptOssForCausalLM", _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "DeepSeek-V3": Family(
        "DeepseekV3ForCausalLM",
        _EXPERTS
        | {
            "num_key_value_heads": 4,
            "n_routed_experts": 4,
            "n_group": 1,
            "topk_group": 1,
            "first_k_dense_replace": 1,
            "q_lora_rank": 16,
            "kv_lora_rank": 16,
            "qk_rope_head_dim": 4,
            "qk_nope_head_dim": 8,
            "v_head_dim": 8,
        },
    ),
    "OLMo-3": Family("Olmo3ForCausalLM", _SLIDING),
}


def get_released_class(name):
    return getattr(transformers, FAMILIES[name].class_name)


def make_family(name, **text_overrides):
    torch.manual_seed(0)
    family, model_class = FAMILIES[name], get_released_class(name)
    fields = TINY_CONFIG | family.text_config | text_overrides
    if family.other_configs:
        fields = {"text_config": fields} | family.other_configs
    return model_class(model_class.config_class(**deepcopy(fields))).eval()


def save_family(directory, name, dtype=torch.float32):
    """Save the model with a tokenizer and any processor's file, and return the directory's name."""
    make_family(name).to(dtype).save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    if FAMILIES[name].other_configs:
        (directory / "preprocessor_config.json").write_text('{"do_resize": false}')
    return str(directory)
