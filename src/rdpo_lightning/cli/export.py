"""`rdpo export`."""

from pathlib import Path

from jsonargparse import ArgumentParser

from ..checkpoint.export import export_checkpoint, export_merged_adapter
from ..checkpoint.hub import HubRepository
from ..errors import require


def run_export(args: list[str]) -> None:
    options = _build_parser().parse_args(args).as_dict()
    ckpt_path, adapter, merge = (options.pop(name) for name in ("ckpt_path", "adapter", "merge"))
    pushes, model_id = options.pop("push_to_hub"), options.pop("hub_model_id")
    directory = Path(options["output"]).expanduser().resolve()
    repository = HubRepository(
        model_id or directory.name, options.pop("hub_private_repo"), options.pop("hub_overwrite")
    )
    require(pushes or not model_id, f"--hub_model_id {model_id} needs --push_to_hub")
    is_upload_only = pushes and not (ckpt_path or adapter)
    if is_upload_only:
        require(
            not merge and options["dtype"] == "auto" and not options["policy"],
            "--merge, --dtype and --policy need --ckpt_path or --adapter",
        )
    else:
        require(
            bool(ckpt_path) != bool(adapter),
            f"export needs either --ckpt_path or --adapter, got {'both' if adapter else 'neither'}",
        )
        if pushes:
            repository.check_writable()  # Before the export, which can take minutes.
        if adapter:
            export_merged_adapter(adapter, **options)
        else:
            export_checkpoint(ckpt_path, merge=merge, **options)
        print(f"The model is in {options['output']}")
    if pushes:
        print(f"Uploaded it to {repository.upload(directory)}")


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="rdpo export", exit_on_error=False)
    parser.add_argument("--ckpt_path", type=str)
    parser.add_argument(
        "--adapter", type=str, help="Merge this adapter, from a directory or the hub, into its base model."
    )
    parser.add_function_arguments(export_checkpoint, as_group=False, skip={"ckpt_path"})
    parser.add_argument(
        "--push_to_hub",
        type=bool,
        nargs="?",
        const=True,
        default=False,
        help="Upload the export. Without --ckpt_path or --adapter, upload the one that --output holds.",
    )
    parser.add_argument(
        "--hub_model_id",
        type=str,
        help="Upload to this OWNER/NAME or NAME. The default is the name of the output directory.",
    )
    parser.add_argument(
        "--hub_private_repo",
        type=bool,
        default=True,
        help="Create the repository as private, and refuse one that is public.",
    )
    parser.add_argument(
        "--hub_overwrite", type=bool, default=False, help="Replace all files of an existing repository."
    )
    return parser
