"""Two ranks equal one process for models with a vision tower, and for those that cannot be packed."""

import torch
from support import family_runs
from support.families import save_family
from support.processes import run_on_two_ranks
from support.rows import make_rows, write_rows


def test_two_ranks_match_one_process(tmp_path):
    write_rows(tmp_path / "pairs.jsonl", make_rows(9))
    for name in {name for name, *_ in family_runs.CASES}:
        save_family(tmp_path / name, name)
    run_on_two_ranks(family_runs.run_all_cases, tmp_path)
    expected = {
        (name, strategy): family_runs.fit_and_score(tmp_path, name, has_adapter)
        for name, strategy, has_adapter in family_runs.CASES
    }
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), expected, atol=2e-3, rtol=0)
