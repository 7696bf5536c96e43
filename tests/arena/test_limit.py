"""A duel's --limit is a fair sample. A stored duel that took the first rows keeps them."""

import json

import pytest
from loopback import serving

import tiltyard
from tiltyard.core.storage import read_log

# The challenger is right on the first fifth of the file alone.
SORTED = [
    {"prompt": f"Row {n}", "answer": "a", "new": "a" if n < 200 else "b", "old": "a" if n % 10 else "b"}
    for n in range(1000)
]


def played(out):
    return [int(item["prompt"].split()[-1]) for item in read_log(out / "items.jsonl")]


def test_a_limit_samples_by_the_seed_and_keeps_the_files_order(tmp_path):
    def duel(name, **options):
        return tiltyard.duel("column:new", "column:old", SORTED, tmp_path / name, metric="exact", **options)

    result = duel("first", limit=200)
    rows = played(result.out)
    assert (result.verdict, result.n, result.challenger) == ("no-go", 200, pytest.approx(0.2, abs=0.08))
    assert rows == sorted(set(rows)) == played(duel("first", limit=200).out)
    assert set(played(duel("fewer", limit=20).out)) < set(rows)
    assert played(duel("other", limit=200, seed=1).out) != rows


def test_a_duel_on_the_first_rows_is_reused_however_often_it_is_repeated(tmp_path, capsys):
    with serving(lambda _: "a") as server:

        def duel(rows, **options):
            return tiltyard.duel("column:new", f"{server.url}#big", rows, tmp_path, metric="exact", limit=5, **options)

        duel(SORTED[:5])
        assert json.loads((tmp_path / "duel.json").read_text())["settings"]["limit"] == 5
        for _ in range(2):
            duel(SORTED)
            assert (played(tmp_path), len(server.requests)) == ([0, 1, 2, 3, 4], 5)
            assert "on the first 5 rows" in capsys.readouterr().err
        duel(SORTED, overwrite=True)
    assert played(tmp_path) != [0, 1, 2, 3, 4]
