"""The command that the review page shows."""

import json
import shlex
from pathlib import Path

from support.audits import make_audit
from support.rows import make_rows, write_rows

from rdpo_lightning import Columns, Source
from rdpo_lightning.audit.clean_command import build_clean_command
from rdpo_lightning.audit.records import iterate_pair_records
from rdpo_lightning.cli import main


def test_commands_apply_decisions_to_each_source_of_mixture(policy):
    rows = make_rows(2)
    renamed_rows = [
        {"prompt": row["prompt"], "it's": row["chosen"], "no: 1": row["rejected"]} for row in rows
    ]
    Path("sections.json").write_text(json.dumps({"first": rows[::-1], "2": rows}))
    mixture = [
        Source(
            write_rows(Path("my $file.jsonl"), renamed_rows), columns=Columns(chosen="it's", rejected="no: 1")
        ),
        Source("sections.json", name="-1", subset="2"),
        Source(rows, name="memory"),
    ]
    audit = make_audit(policy, mixture=mixture)
    records = [record for record in iterate_pair_records(audit) if record["source_row"] == 0]
    write_rows(Path("decisions.jsonl"), [record | {"decision": "drop"} for record in records])
    write_rows(Path("data.jsonl"), rows)
    outputs = []
    for part in audit.data.sources["train"].parts:
        _, *args = shlex.split(build_clean_command(part))
        main(args)
        outputs.append(json.loads(Path(args[-1]).read_text()))
    assert outputs == [renamed_rows[1], {"first": rows[::-1], "2": rows[1:]}, rows[1]]
