import gzip
import json

import numpy as np
import pytest
import zstandard

from tiltyard import TiltyardError
from tiltyard.chess.playing.player import Player
from tiltyard.chess.playing.puzzles import fit_rating, read_puzzles

# A mate in one that either rook gives, and a mate in two.
PUZZLES = """PuzzleId,FEN,Moves,Rating,Themes
a,6k1/p4ppp/8/8/8/8/8/2RR2K1 b - - 0 1,a7a6 d1d8,450,mate mateIn1
b,r5k1/p4ppp/8/8/8/8/3R4/3R2K1 b - - 0 1,a7a6 d2d8 a8d8 d1d8,1200,mate mateIn2
"""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv.gz", gzip.compress(PUZZLES.encode(), mtime=0)),
        ("p.csv.zst", zstandard.compress(PUZZLES.encode())),
        ("p.CSV", ("My puzzles\n\n" + PUZZLES.replace(",", ";").replace("FEN", "fen")).encode("utf-8-sig")),
        ("p.tsv", PUZZLES.replace(",", "\t").replace("\n", "\r\n\r\n").encode("utf-16")),
    ],
    ids=range(4),
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(name, content, tmp_path):
    (tmp_path / "clean.csv").write_text(PUZZLES), (tmp_path / name).write_bytes(content)
    clean = read_puzzles(tmp_path / "clean.csv", 9)
    assert read_puzzles(tmp_path / name, 9) == clean and [one.rating for one in clean] == [450, 1200]
    assert read_puzzles(tmp_path / name, 1) == clean[:1]


@pytest.mark.parametrize(
    ("old", "new"), [("d1d8,450", "d1e8,450"), (" d1d8,450", ",450"), ("450", "nan"), ("6k1/", "8/")]
)
def test_a_broken_puzzle_is_counted_with_its_line(old, new, tmp_path, capsys):
    (path := tmp_path / "p.csv").write_text(PUZZLES.replace(old, new))
    assert len(read_puzzles(path, 9)) == 1
    assert "1 row as broken" in (error := " ".join(capsys.readouterr().err.split())) and "line 2" in error
    with pytest.raises(TiltyardError, match="holds no puzzle"):
        read_puzzles(path, 1)


@pytest.mark.parametrize(
    ("attempts", "solved"),
    [
        ([["c1c8"], ["d2d8"], ["d1d8"]], [1, 1]),
        ([["d1d7"], ["d2d8"], ["d1d7"]], [0, 0]),
        ([["d1d8"], ["a1a1", "d2d8"], ["d1d8"]], [1, 0]),
    ],
)
def test_every_move_must_be_right_at_once_or_mate(cli, entries, attempts, solved, tmp_path, monkeypatch):
    (tmp_path / "p.csv").write_text(PUZZLES)
    script = iter(attempts)
    monkeypatch.setattr(Player, "attempts", lambda *_: next(script, []))
    flags = ["--puzzles", tmp_path / "p.csv", "--games", 0, "--positions", 1, "--json"]
    found = json.loads(cli("chess", "eval", "--model", entries["board"], *flags)[1])["puzzles"]
    assert [(band["lowest"], band["solved"]) for band in found["bands"]] == [(0, solved[0]), (1000, solved[1])]
    assert found["rating"] == (pytest.approx(825) if sum(solved) == 1 else None)


@pytest.mark.parametrize("scale", [400, 1200])
def test_the_interval_holds_the_rating_on_elos_curve_and_on_a_flatter_one(scale):
    generator = np.random.default_rng(0)

    def trial(count):
        ratings = generator.uniform(400, 2600, count)
        return fit_rating(ratings, (generator.random(count) < 1 / (1 + 10 ** ((ratings - 1100) / scale))).tolist())

    true = 1100 if scale == 400 else trial(400_000)[0]
    assert 0.92 < np.mean([low < true < high for _, (low, high) in (trial(500) for _ in range(400))]) < 0.98


def test_a_rating_with_grouped_thousands_is_read_whole(tmp_path):
    rows = [f"6k1/5ppp/8/8/8/8/8/R5K1 b - - 0 1;g8h8 a1a8;{one}" for one in ("1.470", "1,470", "1 470", "1470.0")]
    (tmp_path / "p.csv").write_text("\n".join(["FEN;Moves;Rating", *rows]))
    assert [puzzle.rating for puzzle in read_puzzles(tmp_path / "p.csv", 9)] == [1470] * 4
