"""Run one job with TRL or plain transformers. `speed.py` times this script as a subprocess."""

import argparse
import json
from pathlib import Path

import torch

# TRL's default `per_device_train_batch_size`.
DEFAULT_MICRO_BATCH_SIZE = 8
FLAGS = (
    "bf16",
    "bf16-weights",
    "eager",
    "precompute",
    "checkpointing",
    "no-cudnn",
    "liger",
    "all-linear",
    "nf4",
    "defaults",
)


def get_model_kwargs(args: argparse.Namespace) -> dict:
    """Return the keyword arguments for `from_pretrained`."""
    model_kwargs = {"dtype": torch.bfloat16 if args.bf16_weights else torch.float32}
    if args.eager:
        model_kwargs["attn_implementation"] = "eager"
    if args.nf4:
        from transformers import BitsAndBytesConfig

        model_kwargs["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=torch.bfloat16 if args.bf16 else torch.float32,
        )
    return model_kwargs


def run_trl_job(args: argparse.Namespace) -> None:
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    micro_batch_size = DEFAULT_MICRO_BATCH_SIZE if args.defaults else args.micro_batch
    config_kwargs = {
        "output_dir": args.output,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": args.bf16,
        "max_length": args.max_length,
        "num_train_epochs": 1,
        "learning_rate": 1e-4 if args.lora else 1e-6,
        "save_strategy": "no",
        "report_to": "none",
        "per_device_train_batch_size": micro_batch_size,
        "per_device_eval_batch_size": micro_batch_size,
        "gradient_accumulation_steps": args.batch_size // micro_batch_size,
    }
    if not args.defaults:
        config_kwargs["model_init_kwargs"] = get_model_kwargs(args)
        config_kwargs["gradient_checkpointing"] = args.checkpointing
        config_kwargs["use_liger_kernel"] = args.liger
        if args.precompute:
            config_kwargs["precompute_ref_log_probs"] = True

    dataset = Dataset.from_json(args.path, cache_dir=args.output)
    if args.job == "sft":
        dataset = dataset.rename_column("chosen", "completion").remove_columns("rejected")
    if args.sampling:
        config_kwargs |= {"train_sampling_strategy": args.sampling, "remove_unused_columns": False}
        lengths = [len(row["prompt"]) + max(len(row["chosen"]), len(row["rejected"])) for row in dataset]
        dataset = dataset.add_column("length", lengths).sort("length")  # A reference pass reads in order.
    peft_config = None
    if args.lora:
        peft_config = LoraConfig(
            r=args.lora,
            lora_alpha=2 * args.lora,
            target_modules="all-linear" if args.all_linear else ["q_proj", "k_proj", "v_proj", "o_proj"],
            task_type="SEQ_CLS" if args.job == "reward" else "CAUSAL_LM",
        )
    package, trainer_kwargs = trl, {}
    if args.job == "simpo":
        from transformers import AutoTokenizer
        from trl.experimental import cpo

        package, trainer_kwargs = cpo, {"processing_class": AutoTokenizer.from_pretrained(args.policy)}
        config_kwargs |= {"loss_type": "simpo", "cpo_alpha": 0.0}
    class_prefix = {"sft": "SFT", "reward": "Reward", "simpo": "CPO"}.get(args.job, "DPO")
    trainer = getattr(package, f"{class_prefix}Trainer")(
        args.policy,
        args=getattr(package, f"{class_prefix}Config")(**config_kwargs),
        train_dataset=dataset,
        peft_config=peft_config,
        **trainer_kwargs,
    )
    if args.job == "test":
        trainer.evaluate(trainer.train_dataset)
    else:
        trainer.train()
        trainer.save_model()


@torch.inference_mode()
def run_transformers_job(args: argparse.Namespace) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.policy, **get_model_kwargs(args)).to(device)
    tokenizer = AutoTokenizer.from_pretrained(args.policy, padding_side="left")
    with Path(args.path).open() as file:
        rows = sorted(map(json.loads, file), key=lambda row: len(row["prompt"]))
    if args.job == "generate":
        for start in range(0, len(rows), args.micro_batch):
            prompts = [row["prompt"] for row in rows[start : start + args.micro_batch]]
            inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
            model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=64, num_return_sequences=8)
        return
    for row in rows:
        for column in ("chosen", "rejected"):
            text = row["prompt"] + row[column] + tokenizer.eos_token
            input_ids = tokenizer(text, return_tensors="pt").input_ids.to(device)
            completion_length = input_ids.shape[1] - len(tokenizer(row["prompt"]).input_ids)
            hidden_states = model.base_model(input_ids, use_cache=False)[0][0, -completion_length - 1 : -1]
            logps = model.get_output_embeddings()(hidden_states).float().log_softmax(1)
            logps.gather(1, input_ids[0, -completion_length:, None]).sum().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--job", choices=["dpo", "simpo", "sft", "reward", "test", "predict", "generate"], required=True
    )
    parser.add_argument("--policy", required=True)
    parser.add_argument("--path", required=True, help="JSONL file with prompt, chosen and rejected columns")
    parser.add_argument("--output", required=True)
    parser.add_argument("--lora", type=int, default=0, help="LoRA rank; 0 for full fine-tuning")
    parser.add_argument("--max-length", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--micro-batch", type=int, default=1)
    parser.add_argument("--sampling", choices=["group_by_length", "batch_rebalance"])
    for flag in FLAGS:
        parser.add_argument(f"--{flag}", action="store_true")
    args = parser.parse_args()
    # cuDNN attention can be slow when sequence lengths vary.
    torch.backends.cuda.enable_cudnn_sdp(not args.no_cudnn)
    if args.job in ("predict", "generate"):
        run_transformers_job(args)
    else:
        run_trl_job(args)


if __name__ == "__main__":
    main()
