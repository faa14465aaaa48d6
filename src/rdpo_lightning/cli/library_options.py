"""Help for the options that Lightning and jsonargparse define, where theirs is unclear or untrue here."""

# Arguments of the Trainer's methods that a user of the command rarely needs.
HIDDEN_OPTIONS = ("weights_only", "verbose", "return_predictions")
LIBRARY_DESCRIPTIONS = {
    "config": (
        "Read options from this YAML file. You can repeat the option, and a later value replaces an earlier "
        "one."
    ),
    "print_config": "Print every option as a YAML config, and exit.",
    "seed_everything": "Seed the order of the pairs and an adapter's initial weights. The default is 0.",
    "ckpt_path": (
        "Load this checkpoint. You can also name a run's directory RUN, or pass RUN/best, RUN/last, best or "
        "last."
    ),
    "model": (
        "Pass sft for supervised fine-tuning or reward for a reward model, before the other model options. "
        "The default is preference tuning."
    ),
    "trainer.accelerator": "Run on this kind of device, such as cpu or gpu. The default is a GPU if any.",
    "trainer.strategy": "Divide the work among devices with this strategy, such as ddp or fsdp.",
    "trainer.devices": "Use this many devices, or this list of them. The default is every GPU.",
    "trainer.precision": (
        "Compute in 32-true, bf16-mixed or 16-mixed. The default is bf16-mixed if the hardware has bf16, "
        "and otherwise 32-true."
    ),
    "trainer.max_epochs": "Train for this many epochs. The default is 1, unless steps or time are limited.",
    "trainer.max_steps": "Stop after this many optimizer steps.",
    "trainer.max_time": "Stop after this duration, which is written as DD:HH:MM:SS.",
    "trainer.default_root_dir": (
        "Create the run's directory under this local path. The default is the working directory."
    ),
    "trainer.val_check_interval": (
        "Validate after this many optimizer steps, or this fraction of an epoch. The default is one epoch."
    ),
    "trainer.limit_train_batches": "Limit an epoch to this many optimizer steps, or this fraction of them.",
    "trainer.gradient_clip_val": "Clip the gradient to this norm, unless it is 0. The default is 1.",
    "trainer.accumulate_grad_batches": (
        "Leave this unset. It follows from --data.batch_size and --data.token_budget."
    ),
    "trainer.overfit_batches": "Leave this unset, and use --data.max_pairs instead.",
    "trainer.logger": (
        "Log with this class, such as WandbLogger, or with none if it is false. The default is TensorBoard "
        "in `rdpo fit`, and none otherwise. See --trainer.logger.help CLASS."
    ),
    "trainer.callbacks": (
        "Add a callback, as in --trainer.callbacks+=EarlyStopping. See --trainer.callbacks.help CLASS."
    ),
}
