"""What each command does, and the top-level help. This module imports neither torch nor Lightning."""

from dataclasses import dataclass
from difflib import get_close_matches

from ..errors import InputError
from .layout import format_sections, wrap_text

HELP_FLAGS = ("-h", "--help")


@dataclass(frozen=True)
class Command:
    """The prose of a command's help. The descriptions of its options come from its parser.

    Attributes:
        summary: One sentence, for the list of commands.
        details: The sentences that follow the summary in the command's own help.
        usage: The arguments that the command needs.
        examples: Lists of arguments.
        common_options: The `model`, `data` and `trainer` options that its help shows, separated by spaces.
    """

    summary: str
    details: str
    usage: str
    examples: tuple[str, ...]
    common_options: str = ""


_MODEL_AND_DATA = "--model.policy MODEL --data.path FILE"
_EXPORT_AND_DATA = "--model.policy lightning_logs/version_0/export --data.path pairs.jsonl"
_CHECKPOINT = "--config lightning_logs/version_0/config.yaml --ckpt_path"
_SMALL_MODEL_AND_DATA = "--model.policy HuggingFaceTB/SmolLM2-135M-Instruct --data.path pairs.jsonl"
_COMPARISON = (
    "An export or a checkpoint is compared with the reference model that it was trained against. "
    "Prompts that it was trained on are left out."
)
COMMANDS = {
    "fit": Command(
        "Train a model on preference pairs, validate it and export it.",
        "All parameters are trained unless you give a --model.lora option. Each run writes its checkpoints, "
        "its logs and the trained model to a new directory, lightning_logs/version_N.",
        _MODEL_AND_DATA,
        (
            "--config configs/quickstart.yaml",
            f"{_SMALL_MODEL_AND_DATA} --model.lora.r 16",
            f"{_CHECKPOINT} last",
        ),
        "model.policy model.lora.r model.objective model.uncertainty model.beta model.learning_rate "
        "model.lr_scheduler model.quantization model data.path data.val_fraction data.batch_size "
        "data.max_length data.token_budget data.max_pairs trainer.max_epochs trainer.max_steps "
        "trainer.devices trainer.precision trainer.default_root_dir",
    ),
    "validate": Command(
        "Print a model's metrics on the validation pairs.",
        _COMPARISON,
        _MODEL_AND_DATA,
        (_EXPORT_AND_DATA, f"{_CHECKPOINT} best"),
        "model.policy model.reference model.beta model data.path data.val_path data.max_length "
        "data.token_budget trainer.devices trainer.precision",
    ),
    "test": Command(
        "Print a model's metrics on the test pairs, with 95% confidence intervals.",
        _COMPARISON,
        _MODEL_AND_DATA,
        (_EXPORT_AND_DATA, f"{_CHECKPOINT} best"),
        "model.policy model.reference model.beta model.reward_model model data.path data.test_path "
        "data.max_test_pairs data.max_length data.token_budget trainer.devices trainer.precision",
    ),
    "predict": Command(
        "Write each pair's log-probabilities or rewards to a file.",
        "The file has one line of JSON for each pair, in the order of the input.",
        f"{_MODEL_AND_DATA} --output FILE",
        (f"{_EXPORT_AND_DATA} --output scores.jsonl",),
        "model.policy model data.path data.max_length data.token_budget trainer.devices trainer.precision",
    ),
    "generate": Command(
        "Complete prompts, and favour completions that resemble the training data.",
        "The command samples several candidates for each prompt, and picks one with a probability "
        "proportional to exp(−strength · κ / β). The uncertainty κ is large for a completion that few "
        "training pairs resemble. If the model's export does not include κ, --data.path names the pairs to "
        "fit it to.",
        "--model.policy MODEL (--prompt TEXT | --prompts FILE)",
        (
            '--model.policy lightning_logs/version_0/export --prompt "How do I boil an egg?"',
            "--model.policy trl_output --data.path pairs.jsonl --prompts prompts.jsonl --output out.jsonl",
        ),
        "model.policy model.beta model.device data.path",
    ),
    "export": Command(
        "Convert a checkpoint to a model directory, merge an adapter, or upload a model.",
        "transformers or peft loads the directory without this package.",
        "(--ckpt_path CHECKPOINT | --adapter ADAPTER | --push_to_hub) --output DIRECTORY",
        (
            "--ckpt_path lightning_logs/version_0 --output model",
            "--adapter lightning_logs/version_0/export --output merged",
            "--output merged --push_to_hub --hub_model_id OWNER/NAME",
        ),
    ),
    "inspect": Command(
        "Describe a data set as a model would see it.",
        "The command reads and tokenizes the data as `rdpo fit` does, but it loads no model weights.",
        _MODEL_AND_DATA,
        (_SMALL_MODEL_AND_DATA,),
        "model.policy data.path data.columns data.template data.max_length data.on_bad_row",
    ),
    "audit": Command(
        "Find wrong labels, unreliable raters and biases toward a style.",
        "The command makes one forward pass over the pairs and trains nothing. It writes a page on which you "
        "can review the suspect pairs, and `rdpo clean` then applies your decisions.",
        f"{_MODEL_AND_DATA} --output DIRECTORY",
        (f"{_SMALL_MODEL_AND_DATA} --output audit",),
        "model.policy data.path data.columns data.max_length data.on_bad_row",
    ),
    "clean": Command(
        "Write a copy of a data file with its wrong labels flipped or dropped.",
        "The command applies the decisions from the review page of `rdpo audit`, a threshold on the audit's "
        "probabilities, or both. It never changes its input.",
        "--data.path FILE (--decisions FILE | --audit DIRECTORY) --output FILE",
        (
            "--data.path pairs.jsonl --decisions decisions.jsonl --output cleaned.jsonl",
            "--data.path pairs.jsonl --audit audit --threshold 0.9 --output cleaned.jsonl",
        ),
        "data.path data.columns data.subset",
    ),
    "study compare": Command(
        "Compare training methods over data conditions and seeds.",
        "A YAML file describes the study. Any option of `rdpo fit`, such as --model.policy, applies to every "
        "run. Run the same command again to continue an unfinished study.",
        "FILE --output DIRECTORY",
        ("configs/studies/own_data.yaml --output study --model.policy MODEL --data.path pairs.jsonl",),
    ),
    "study gridworld": Command(
        "Compare DPO and Robust DPO in a small tabular environment.",
        "The policies are computed in closed form, so the study needs no language model.",
        "--output DIRECTORY",
        ("--output gridworld",),
    ),
}
# Other tools' names for the commands, and the last words of ours.
_SYNONYMS = {
    "train": "fit",
    "eval": "test",
    "evaluate": "test",
    "merge": "export",
    "compare": "study compare",
    "gridworld": "study gridworld",
}


def format_overview(group: str = "") -> str:
    """List every command, or those whose first word is `group`."""
    summaries = {name: command.summary for name, command in COMMANDS.items() if name.startswith(group)}
    introduction = (
        "rdpo tunes language models on preference pairs with DPO and Robust DPO, and finds the wrong labels "
        "and the biases in those pairs."
    )
    next_steps = (
        "Run `rdpo COMMAND --help` for a command's examples and options, or `rdpo --version` for the "
        "version. To try a small demonstration, run `rdpo fit --config configs/quickstart.yaml`."
    )
    return "\n\n".join(
        [
            "Usage: rdpo COMMAND [OPTIONS]",
            wrap_text(introduction),
            format_sections({"Commands": summaries}),
            wrap_text(next_steps),
        ]
    )


def split_command(args: list[str]) -> tuple[str, list[str]]:
    """Return the name of the command that `args` starts with, and the remaining arguments."""
    word_count = 2 if args[0] == "study" else 1
    name = " ".join(args[:word_count])
    if name in COMMANDS and len(name.split()) == word_count:
        return name, args[word_count:]
    candidates = {command: command for command in COMMANDS} | _SYNONYMS
    if matches := get_close_matches(args[:word_count][-1], candidates, n=1):
        raise InputError(f"{name!r} is not a command; did you mean `rdpo {candidates[matches[0]]}`?")
    raise InputError(f"{name!r} is not a command; the commands are {', '.join(COMMANDS)}")
