"""Reading a study's YAML file."""

from pathlib import Path

import pytest

from rdpo_lightning import InputError
from rdpo_lightning.studies.design import Design

STUDY_TEXT = "methods:\n  é: {model: {beta: 0.2}}\n  0.1:\n"


def read_run_keys(content):
    Path("study.yaml").write_bytes(content)
    return [run.key for run in Design.read("study.yaml", [], []).runs]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_run_keys_ignore_encoding_and_line_endings(encoding, newline):
    content = STUDY_TEXT.replace("\n", newline).encode(encoding)
    assert read_run_keys(content) == read_run_keys(STUDY_TEXT.encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"methods: {a: , a: }", "keys must be unique, got 'a' 2 times"),
        (STUDY_TEXT.encode("cp1252"), "cannot read"),
        (b"", "mapping"),
    ],
    ids=["duplicate_key", "cp1252", "empty"],
)
def test_invalid_file_is_rejected(content, message):
    with pytest.raises(InputError, match=message):
        read_run_keys(content)


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("{data: {mixture: [a.jsonl, {path: b.jsonl, count: 3}]}}", []),
        ("{}", ["--data.mixture", "[a.jsonl, b.jsonl]"]),
        ("{}", ["--data.mixture+={path: b.jsonl}"]),
    ],
)
def test_run_key_depends_on_content_of_mixture(base, options):
    Path("study.yaml").write_text(f"base: {base}\nmethods: {{dpo: }}")

    def compute_key(content):
        Path("b.jsonl").write_text(content)
        return Design.read("study.yaml", [], options).runs[0].key

    assert compute_key("1") == compute_key("1") != compute_key("2")
