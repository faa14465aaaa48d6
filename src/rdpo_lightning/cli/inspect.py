"""`rdpo inspect`."""

import json

from ..data.inspection import format_summary, summarize_dataset
from ..datamodules.preference import PreferenceDataModule
from ..errors import require
from ..modules.language import LanguageModule
from ..parsing.arguments import build_component_parser, instantiate_components


def run_inspect(args: list[str]) -> None:
    parser = build_component_parser("inspect")
    parser.add_argument("--json", action="store_true", help="Print the description as one JSON object.")
    config = instantiate_components(parser, args)
    module, data = config.model, config.data
    is_supported = isinstance(module, LanguageModule) and isinstance(data, PreferenceDataModule)
    require(
        is_supported,
        "inspect needs a LanguageModule and a PreferenceDataModule, "
        f"got {type(module).__name__} and {type(data).__name__}",
    )
    data.connect(module.build_data_context())
    role = next(iter(data.sources))
    summary = {"source": data.sources[role].name} | summarize_dataset(
        data.load_dataset(role), module.tokenizer
    )
    print(json.dumps(summary) if config.json else format_summary(summary))
