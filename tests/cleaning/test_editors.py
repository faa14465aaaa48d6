"""Every file format keeps all that is not changed."""

import codecs
import gzip
import json
import random
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet
from support.cleaning import apply_decisions, flip_by_threshold, list_pairs
from support.records import read_train_records

from rdpo_lightning import Columns, InputError

ROWS = [
    '{"id": 12345678901234567890123, "prompt": "é", "chosen": 4.50, "rejected": "\\u00e9 \\"x\\"", "t": 1e2}',
    '{"id":"007","prompt":"q","chosen":"=1+1","rejected":"]}"}',
    '{ "id" : null , "prompt" : "r" , "chosen" : "y" , "rejected" : "n" }',
]
TABLE = (
    "Préférences des élèves\r\n\r\n"
    'id;prompt;chosen;rejected;note;;\r\n007;é;"a;\r\n""b""";=1+1;\r\n# comment\r\n'
    '12345678901234567890;"q";"y";n;1,250;;\r\nbad;row\r\n1;q;y;n;note;x;y;z\r\n;;;;\r\n3;r; y;n;'
)
TEXT_FILES = {
    "a.jsonl": ("# comment\r\n" + "\r\n\r\n{bad\r\n".join(ROWS)).encode(),
    "lines.json": "\n".join(ROWS).encode("utf-8-sig"),
    "list.json": f"[\n  {',\n  '.join(ROWS)}\n]\n".encode("utf-16"),
    "wrapped.json": f'{{"version": 1.10, "data": [{ROWS[0]},\r\n{ROWS[1]} ,{ROWS[2]}], "end": []}}'.encode(),
    "keyed.json": ("{" + ",".join(f'"k{index}":{row}' for index, row in enumerate(ROWS)) + "}").encode(),
    "a.jsonl.gz": gzip.compress("\n".join(ROWS).encode(), mtime=0),
    "windows.csv": TABLE.encode("cp1252"),
    "big_endian.csv": codecs.BOM_UTF16_BE + TABLE.encode("utf-16-be"),
    "raw.tsv": b'prompt\tchosen\trejected\nq\t"y" he said\tn\nr\t5" long\t"n"\ns\ty "\tn\n',
    "spaced.txt": b'prompt, a, b, winner\nq, "y, z", n, A\nq, y, n, tie\nr, y, n, B\ns, y, n, B\n',
    "quoted.csv": b'"prompt","a","b","winner"\n' + b'"q","y","n","a"\n' * 3,
    "lists.csv": b"prompt,responses,scores\n" + b"q,\"['y', 'n']\",\"[1.50,2]\"\n" * 3,
}


def write_file(name):
    Path(name).write_bytes(TEXT_FILES[name])
    return name


@pytest.mark.parametrize("name", TEXT_FILES)
def test_no_change_and_double_flip_keep_every_byte(name):
    path = write_file(name)
    assert apply_decisions(path, [None] * 3).read_bytes() == TEXT_FILES[name]
    flipped = flip_by_threshold(path, [True] * 3)
    assert not {pair["pair_hash"] for pair in list_pairs(flipped)} & {
        pair["pair_hash"] for pair in list_pairs(path)
    }
    assert flip_by_threshold(flipped, [True] * 3).read_bytes() == TEXT_FILES[name]


@pytest.mark.parametrize("name", TEXT_FILES)
def test_random_decisions_are_read_back(name):
    path, generator = write_file(name), random.Random(name)
    for _ in range(4):
        actions = generator.sample(["keep", "flip", "drop", None], 3)
        remaining = [
            (pair, action) for pair, action in zip(list_pairs(path), actions, strict=True) if action != "drop"
        ]
        for (before, action), after in zip(
            remaining, list_pairs(apply_decisions(path, actions)), strict=True
        ):
            assert (before["pair_hash"] != after["pair_hash"]) == (action == "flip")
            assert after["reviewed"] == bool(action)
    assert Path(path).read_bytes() == TEXT_FILES[name]


def test_table_gains_column_and_keeps_bad_rows():
    output = apply_decisions(write_file("windows.csv"), ["flip", "drop", None])
    assert output.read_bytes().decode("cp1252") == (
        "Préférences des élèves\r\n\r\nid;prompt;chosen;rejected;note;reviewed;;\r\n"
        '007;é;=1+1;"a;\r\n""b""";;true\r\n'
        "# comment\r\nbad;row\r\n1;q;y;n;note;;x;y;z\r\n;;;;;\r\n3;r; y;n;;"
    )


def test_json_keeps_wrapper_and_indentation():
    rows = [{"prompt": "q", "chosen": "y", "rejected": "n"}] * 3
    Path("a.json").write_text(json.dumps({"name": "x", "rows": rows}, indent=2))
    expected = {"name": "x", "rows": [rows[0] | {"chosen": "n", "rejected": "y", "reviewed": True}]}
    assert apply_decisions("a.json", ["drop", "flip", "drop"]).read_text() == json.dumps(expected, indent=2)


def test_parquet_keeps_schema_and_values():
    table = pa.table(
        {
            "id": pa.array([2**63 + 1, None, 3], pa.uint64()),
            "time": pa.array([1, 2, 3], pa.timestamp("ns")),
            **{name: [name] * 3 for name in ("prompt", "response_a", "response_b")},
            "winner": pa.array(["model_a", "tie", "model_a"]).dictionary_encode(),
        },
        metadata={"origin": "test"},
    )
    parquet.write_table(table, "a.parquet", compression="zstd")
    output = parquet.read_table(apply_decisions("a.parquet", ["flip", "drop"]))
    assert output.drop_columns("reviewed").schema.equals(
        parquet.read_schema("a.parquet"), check_metadata=True
    )
    assert output.drop_columns(["winner", "reviewed"]) == table.drop_columns("winner")[:2]
    assert output.select(["winner", "reviewed"]).to_pydict() == {
        "winner": ["model_b", "tie"],
        "reviewed": [True, None],
    }


def write_workbook(rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for row in workbook.active.rows:
        for cell in row:
            if cell.data_type == "f":
                cell.data_type = "s"
    workbook.create_sheet("notes").append(["kept", "=1+1"])
    workbook.save("a.xlsx")
    return workbook


def test_workbook_keeps_types_and_never_makes_formulas(caplog):
    rows = [
        ["Title"],
        ["id", "prompt", "chosen", "rejected"],
        [1, "q", "y", "n"],
        ["007", "q", "=SUM(A1)", 5],
    ]
    write_workbook([*rows, [2, "q", "y", "n"], [3, None, "=2", "n"]])
    workbook = openpyxl.load_workbook(apply_decisions("a.xlsx", ["drop", "flip", "drop", None]))
    assert list(workbook.active.values)[1:] == [
        ("id", "prompt", "chosen", "rejected", "reviewed"),
        ("007", "q", 5, "=SUM(A1)", True),
        (3, None, "=2", "n", None),
    ]
    assert workbook.active["D3"].data_type == workbook.active["C4"].data_type == "s"
    assert workbook["notes"]["A1"].value == "kept" and "1 formulas" in caplog.text


def test_workbook_winner_stays_number():
    write_workbook([["prompt", "a", "b", "label"], ["q", "y", "n", 0]])
    columns = Columns(winner="label", labels=[0, 1])
    flipped = flip_by_threshold("a.xlsx", [True], columns)
    assert openpyxl.load_workbook(flipped).active["D2"].value == 1
    assert read_train_records(flip_by_threshold(flipped, [True], columns)) == read_train_records("a.xlsx")


def test_output_that_would_be_misread_is_refused():
    # Only the dropped row shows that this file's quotation marks are text.
    Path("a.tsv").write_text('prompt\tchosen\trejected\nq\t5" long\tn\nr\t"y""es"\tn\n')
    with pytest.raises(InputError, match="cannot write clean-a.tsv faithfully: a.tsv, line 3"):
        apply_decisions("a.tsv", ["drop", None])
    assert not Path("clean-a.tsv").exists()
