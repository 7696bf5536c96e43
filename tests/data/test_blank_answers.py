"""Mostly blank answers are an error, since the rows that are left would reward a model that flags everything."""

import pytest
import tiny

import tiltyard
from tiltyard import TiltyardError
from tiltyard.data.cache import stored_rows

MOSTLY_BLANK = r"30 of 40 rows have a blank answer \(first: .*(row|line) 11\).* such as `none`"


def flagged(blank, filled=10):
    """Return 40 rows, of which the first `filled` are violations and the rest have the cells `blank`."""
    cells = [{"label": ("spam", "abuse")[index % 2]} for index in range(filled)] + [blank] * (40 - filled)
    return [{"text": f"post {index}", "new": "spam", "old": "none"} | cell for index, cell in enumerate(cells)]


@pytest.mark.parametrize("blank", [{"label": ""}, {"label": " "}, {"label": None}, {}])
def test_a_duel_refuses_mostly_blank_references(tmp_path, blank):
    with pytest.raises(TiltyardError, match=MOSTLY_BLANK):
        tiltyard.duel("column:new", "column:old", flagged(blank), tmp_path, metric="label")


def test_the_remedy_works_and_some_blanks_are_only_dropped(tmp_path):
    filled_in = tiltyard.duel("column:new", "column:old", flagged({"label": "none"}), tmp_path / "a", metric="label")
    assert (filled_in.challenger, filled_in.king) == (5 / 40, 30 / 40)
    half = tiltyard.duel("column:new", "column:old", flagged({"label": ""}, 20), tmp_path / "b", metric="label")
    assert half.n == 20
    assert tiltyard.duel("column:new", "column:old", flagged({"label": ""}), tmp_path / "c", metric="answered").n == 40


def test_training_refuses_them_before_it_starts(llama, tmp_path, monkeypatch):
    rows = flagged({"label": ""})
    with pytest.raises(TiltyardError, match=MOSTLY_BLANK):
        tiltyard.sft(llama, flagged({"label": "none"}), tmp_path / "run", eval_data=rows)
    monkeypatch.setattr(stored_rows, "_BYTES_IN_MEMORY", 0)
    tiny.write_rows(tmp_path / "rows.jsonl", rows)
    for source in (rows, tmp_path / "rows.jsonl"):
        with pytest.raises(TiltyardError, match=MOSTLY_BLANK):
            tiltyard.sft(llama, source, tmp_path / "run", labels="auto")
