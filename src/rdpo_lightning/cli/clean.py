"""`rdpo clean`."""

import json
import shlex

from jsonargparse import ArgumentParser

from ..cleaning.clean import clean_labels
from ..data.columns import Columns, list_names
from ..errors import escape_control_characters


def run_clean(args: list[str]) -> None:
    options = (parser := _build_parser()).instantiate_classes(parser.parse_args(args))
    data = options.pop("data")
    summary = clean_labels(data.path, columns=data.columns, subset=data.subset, **options.as_dict())
    arguments = ["--model.policy", "MODEL", "--data.path", str(summary.output)]
    for name, value in (data.columns or Columns()).get_options().items():
        arguments += [f"--data.columns.{name}", value if isinstance(value, str) else json.dumps(value)]
    if data.subset:
        arguments += ["--data.subset", json.dumps(list_names(data.subset))]
    audit_directory = summary.output.with_name(f"{summary.output.name.partition('.')[0]}-audit")
    lines = [
        str(summary),
        f"To audit it:    {shlex.join(['rdpo', 'audit', *arguments, '--output', str(audit_directory)])}",
        f"To train on it: {shlex.join(['rdpo', 'fit', *arguments])}",
    ]
    print(escape_control_characters("\n".join(lines)))


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="rdpo clean", exit_on_error=False)
    parser.add_argument("--data.path", type=str, required=True, help="Read the data file that was audited.")
    parser.add_argument("--data.columns", type=Columns | None, help="Repeat the audit's column mapping.")
    parser.add_argument(
        "--data.subset", type=list[str] | str | None, help="Repeat the audit's sheets or JSON keys."
    )
    parser.add_function_arguments(clean_labels, as_group=False, skip={"path", "columns", "subset"})
    return parser
