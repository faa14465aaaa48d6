"""`rdpo generate`."""

import re
from pathlib import Path

from jsonargparse import ArgumentParser

from ..data.columns import Columns
from ..data.prompt_files import read_prompts
from ..datamodules.preference import PreferenceDataModule
from ..errors import require, require_minimum
from ..modules.robust_generator import Candidates, RobustGenerator
from ..storage.atomic import encode_json_lines
from ..storage.outputs import Outputs


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="rdpo generate", exit_on_error=False)
    parser.add_argument("-c", "--config", action="config")
    parser.add_class_arguments(RobustGenerator, "model")
    parser.add_argument("--data", type=PreferenceDataModule | None)
    parser.add_argument("--prompt", action="append", help="Complete this prompt. You can repeat the option.")
    parser.add_argument("--prompts", type=str, help="Complete the prompts in this file of prompts or pairs.")
    parser.add_argument(
        "--prompt_column", type=str, help="Name that file's column of prompts, if it is not recognized."
    )
    parser.add_argument(
        "-n", "--candidates", type=int, default=8, help="Sample this many candidates for each prompt."
    )
    parser.add_argument(
        "--strength",
        type=float,
        default=1.0,
        help="Multiply κ by this factor. 0 samples the model as it is, and needs no κ.",
    )
    parser.add_argument("--new_tokens", type=int, default=128, help="Limit a completion to this many tokens.")
    parser.add_argument(
        "--temperature", type=float, default=1.0, help="Sample the candidates at this temperature."
    )
    parser.add_argument("--seed", type=int, default=0, help="Sample and pick the candidates with this seed.")
    parser.add_argument(
        "--output",
        type=Path,
        help="Write every candidate and its κ to this JSON Lines file, instead of printing the picks.",
    )
    return parser


def run_generate(args: list[str]) -> None:
    parser = _build_parser()
    config = parser.parse_args(args)
    require(
        bool(config.prompt) != bool(config.prompts),
        f"pass either --prompt TEXT or --prompts FILE, got {'both' if config.prompt else 'neither'}",
    )
    require_minimum("--strength", config.strength, 0)
    prompts = config.prompt or read_prompts(config.prompts, Columns(prompt=config.prompt_column))
    components = parser.instantiate_classes(config)
    generator, data = components.model, components.data
    if config.output:
        prompt_paths = [Path(config.prompts).expanduser()] if config.prompts else []
        outputs = Outputs("generate", [config.output], prompt_paths + (data.input_paths if data else []))
    if data:
        generator.fit_kappa(data)
    needs_kappa = bool(config.strength or (config.output and generator.kappa_model))
    candidate_count = config.candidates if needs_kappa or config.output else 1
    results = generator.draw(
        prompts, candidate_count, config.new_tokens, config.temperature, config.seed, needs_kappa
    )
    if not config.output:
        print("\n\n".join(_escape_terminal_controls(result.pick(config.strength)) for result in results))
        return
    contents = config.prompt or [exchange.prompt for exchange in prompts]
    records = [
        _build_record(index, contents[index], result, config.strength) for index, result in enumerate(results)
    ]
    outputs.write({config.output.name: encode_json_lines(records)})
    print(f"Wrote {len(results)} responses to {config.output}")


def _build_record(row_index: int, prompt: object, result: Candidates, strength: float) -> dict[str, object]:
    kappa = [None] * len(result.texts) if result.kappa is None else result.kappa.tolist()
    candidates = [
        {"response": text, "kappa": value, "weight": weight}
        for text, value, weight in zip(result.texts, kappa, result.weights(strength).tolist(), strict=True)
    ]
    selected = candidates[result.choose_index(strength)]
    return {
        "row": row_index,
        "prompt": prompt,
        "response": selected["response"],
        "kappa": selected["kappa"],
        "candidates": candidates,
    }


def _escape_terminal_controls(text: str) -> str:
    """A model can write control characters, which a terminal would obey. Tabs and newlines are kept."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
