"""One step of TRL's trainers that have no reference model."""

import torch
import transformers
lazy import datasets
lazy from trl.experimental import cpo, orpo

from .trl_step import TRLStep


def run_reference_free_trl_step(policy, rows, method, **config_options):
    """Run `CPOTrainer` ("cpo") or `ORPOTrainer` ("orpo") with one row in each micro-batch."""
    config_class, trainer_class = (
        (cpo.CPOConfig, cpo.CPOTrainer) if method == "cpo" else (orpo.ORPOConfig, orpo.ORPOTrainer)
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(policy)
    tokenizer = transformers.AutoTokenizer.from_pretrained(policy, pad_token="</s>")
    tokenizer.bos_token = None  # These trainers would prepend it, although the tokenizer does not.
    config = config_class(
        "trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        remove_unused_columns=False,
        **config_options,
    )
    trainer = trainer_class(
        model, args=config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    batches = [trainer.data_collator([row]) for row in trainer.train_dataset]
    losses, metrics = zip(*(trainer.get_batch_loss_metrics(model, batch) for batch in batches), strict=True)
    loss = torch.stack(losses).mean()
    loss.backward()
    return TRLStep(
        loss.item(),
        {name: parameter.grad for name, parameter in model.named_parameters()},
        {name: sum(float(entry[name]) for entry in metrics) / len(rows) for name in metrics[0]},
    )
