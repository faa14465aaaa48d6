"""`rdpo audit`."""

from pathlib import Path

from ..datamodules.preference import PreferenceDataModule
from ..distributed.device import Precision
from ..errors import escape_control_characters, require
from ..modules.preference import PreferenceModule
from ..parsing.arguments import build_component_parser, instantiate_components
from ..uncertainty.text_encoder import DEFAULT_ENCODER
lazy from ..audit.audit import audit_labels
lazy from ..audit.outputs import create_audit_outputs
lazy from ..audit.tables import list_findings


def run_audit(args: list[str]) -> None:
    parser = build_component_parser("audit")
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        help="Write report.html, pairs.jsonl and summary.json to this directory.",
    )
    parser.add_argument(
        "--encoder",
        type=str | None,
        default=DEFAULT_ENCODER,
        help="Take a second set of features from this sentence encoder, or from none if it is null.",
    )
    parser.add_argument(
        "--reward_model", type=str | None, help="Use this reward model's scores as further evidence."
    )
    parser.add_argument(
        "--patterns",
        type=list[str],
        default=[],
        help="Also measure the labels' bias toward each regular expression in this list.",
    )
    parser.add_argument(
        "--device", type=str, help="Run on this device. The default is a GPU if there is one."
    )
    parser.add_argument(
        "--precision", type=Precision, help="Compute in this precision. The default is the fastest safe one."
    )
    config = instantiate_components(parser, args)
    module, data, output_directory = config.model, config.data, config.output.expanduser()
    is_supported = isinstance(module, PreferenceModule) and isinstance(data, PreferenceDataModule)
    require(
        is_supported,
        "audit needs a PreferenceModule and a PreferenceDataModule, "
        f"got {type(module).__name__} and {type(data).__name__}",
    )
    create_audit_outputs(output_directory, data)  # Raises before the forward pass.
    audit = audit_labels(
        module, data, config.encoder, config.device, config.precision, config.reward_model, config.patterns
    )
    audit.write(output_directory)
    print(escape_control_characters(str(data.datasets[audit.role])))
    for finding in [str(audit), *list_findings(audit.raters, audit.styles, audit.labels.error_rate)]:
        print(escape_control_characters(finding))
    print(f"Review the pairs in {output_directory / 'report.html'}")
