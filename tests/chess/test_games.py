import gzip
import io
import re

import chess.pgn
import datasets
import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from tiltyard import TiltyardError
from tiltyard.chess.data import games as reader
from tiltyard.chess.data.games import read_games, split_holdout
from tiltyard.chess.data.notation import moves_of, spell
from tiltyard.chess.data.pgn import read_pgn

PGN = """[Event "Café"]
[White "A ] b"]

1. e4 {a comment (with 1-0
[%clk 0:01:00] two lines} e5 $1 (1... c5 (1... e6) 2. Nf3 {)}) 2. Nf3!? Nc6 ; 3. a3
3.Bc4 3...Bc5 +/- 4. O-O 1-0

[Event "Second"]

1. d4 d5 *
"""
READ = ["WPe2e4 BPe7e5 WNg1f3 BNb8c6 WBf1c4 BBf8c5 WKe1g1(o)", "WPd2d4 BPd7d5"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.pgn", PGN.encode()),
        ("UPPER.PGN", PGN.encode("utf-8-sig")),
        ("utf16.pgn", PGN.encode("utf-16")),
        ("windows.pgn", PGN.replace("\n", "\r\n").encode("cp1252") + b"\x1a"),
        ("mac.pgn", PGN.replace("\n", "\r").encode()),
        ("spaced.pgn", PGN.replace("\n", "\n\n").encode()),
        ("tight.pgn", PGN.replace("\n\n", "\n").replace(" 1-0\n[Ev", "\n[Ev").encode()),
        ("joined.pgn", PGN.replace("[Event", "\ufeff[Event").encode()),
        ("typeset.pgn", PGN.replace("N", "♘").replace("O-O 1-0", "0\u20130 ½\u2013½").replace("...", "…").encode()),
        ("games.pgn.gz", gzip.compress(PGN.encode())),
        ("games.pgn.zst", zstandard.compress(PGN[:40].encode()) + zstandard.compress(PGN[40:].encode())),
        ("games.txt", "\r\n\r\n".join(READ).encode("utf-16")),
        ("games.csv", "\n".join(["Id; Text", *(f"1;{game}" for game in READ)]).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them_give_the_same_games(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert vars(read_games(tmp_path)) == {"games": READ, "skipped": []}


@pytest.mark.parametrize("capture", ["exd6", "exd6ep", "exd6e.p.", "exd6 e.p.", "e5xd6", "e5-d6"])
def test_en_passant_may_be_written_in_many_ways(capture):
    (game,) = read_pgn([f"1. e4 a6 2. e5 d5 3. {capture} cxd6"])
    assert game.spelled().endswith("WPe5d6(xE) BPc7d6(x)")


@given(st.randoms(use_true_random=True), st.lists(st.text(st.characters(codec="utf-8")), min_size=1, max_size=4))
def test_main_lines_survive_any_comments_variations_and_wrapping(games, random, comments):
    chosen, text = [moves[:30] for moves in random.sample(games, 2)], ""
    for moves in chosen:
        node = game = chess.pgn.Game()
        for move in moves:
            node = node.add_variation(move, comment=random.choice(["", "", *comments]), nags=random.sample(range(9), 1))
            if random.random() < 0.2:
                node.parent.add_variation(random.choice(list(node.parent.board().legal_moves)), comment=comments[0])
        text += game.accept(chess.pgn.StringExporter(columns=random.choice([None, 20, 80]))) + "\n"
    assert [moves_of(game.spelled()) for game in read_pgn(io.StringIO(text))] == chosen


@given(st.lists(st.sampled_from([*'{}()[]";%\n *$.', "e4", "e5", "1-0", "--", "Event", "\0"]) | st.text(max_size=3)))
def test_no_damage_reaches_the_next_game(pieces):
    *damaged, last = read_pgn(io.StringIO(f'[Event "a"]\n{"".join(pieces)}\n[Event "b"]\n1. d4 d5 *\n'))
    assert damaged
    assert (last.tags["event"], last.spelled()) == ("b", READ[1])


@pytest.mark.parametrize(
    ("game", "reason"),
    [
        ('[Variant "Atomic"]\n1. e4 *', "a variant"),
        ('[FEN "8/8/8/8/8/k7/8/K7 w - - 0 1"]\n1. Kb1 *', "played from a set-up position"),
        ("1. d4 d5 1-0", "a repeat"),
        ("0-1", "empty"),
        ("1. Sf3 d5 *", "broken.*'Sf3' is not a legal move in English"),
        ("1. e4 -- 2. d4 *", "broken.*'--'"),
        ("1. e4 e5 2. Ke3 *", "broken.*at move 2"),
        ("1. e4 {never closed", "broken.*comment"),
        ("1. e4 (1. d4", "broken.*variation"),
    ],
)
def test_unusable_games_are_counted_with_their_reason_and_line(tmp_path, game, reason):
    path = tmp_path / "games.pgn"
    path.write_text(f'{PGN}[Event "x"]\n{game}\n', encoding="utf-8")
    found = read_games(path)
    assert found.games == READ
    assert len(found.skipped) == 1 and f"{path}, line 11" in found.skipped[0]
    assert re.match(f"Skipped 1 game as {reason}", found.skipped[0])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", PGN.encode(), "must be named .pgn"),
        ("a.pgn", PGN.encode("utf-16-be").replace(b"\xe9", b"e"), "byte-order mark"),
        ("a.pgn", b"", "no usable game"),
        ("a.pgn.gz", gzip.compress(PGN.encode())[:60], "cannot be read"),
        ("a.pgn.zst", b"not compressed", "cannot be read"),
        ("a.jsonl", b'{"moves": "e4"}', "no column named text, only moves"),
        ("a.cbh", b"x", "cannot tell its format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_names_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TiltyardError, match=cause):
        read_games(tmp_path / name)


def test_parquet_and_the_hub_are_read_in_any_dialect(games, tmp_path, monkeypatch):
    table = {"text": [spell(games[0], "arena"), spell(games[1], "template"), spell(games[2])]}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "0.parquet")
    splits = {("owner/games", None, "train[:3]"): datasets.Dataset.from_dict(table)}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name, split, **_: splits[*name, split])
    expected = [spell(moves) for moves in games[:3]]
    assert read_games(tmp_path).games == read_games("owner/games", "train[:3]").games == expected
    assert read_games(tmp_path, limit=2).games == expected[:2]


def test_the_cache_follows_the_content(tmp_path, monkeypatch):
    path, cache = tmp_path / "games.txt", tmp_path / "cache"
    monkeypatch.setattr(reader, "_MIN_GAMES_TO_CACHE", 1)
    for games in (READ, READ[::-1]):
        path.write_text("\n".join(games))
        assert read_games(path, cache=cache).games == games
    for stored in cache.iterdir():
        stored.write_text("{cut")
    assert read_games(path, cache=cache).games == READ[::-1]
    monkeypatch.setattr(reader, "normalise_game", None)
    assert read_games(path, cache=cache).games == READ[::-1]


def test_the_held_out_games_do_not_depend_on_the_order(games):
    texts = [spell(moves) for moves in games]
    kept, held = split_holdout(texts, 5, 0)
    assert sorted(kept + held) == sorted(texts) and len(held) == 5
    assert held == split_holdout(texts[::-1], 5, 0)[1] != split_holdout(texts, 5, 1)[1]


@pytest.mark.parametrize(("folder", "limit"), [("pgn_odd", 50), ("lichess", 25)])
def test_real_files_give_the_games_that_python_chess_finds(shared, folder, limit):
    for path in sorted((shared / folder).glob("*.pgn*")):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            theirs = filter(None, [chess.pgn.read_game(file) for _ in range(limit)])
        usable = [game for game in theirs if not game.errors and "FEN" not in game.headers and game.next()]
        if expected := list(dict.fromkeys(spell(game.mainline_moves()) for game in usable)):
            assert read_games(path, limit=limit).games == expected, path
        else:
            with pytest.raises(TiltyardError, match="Skipped"):
                read_games(path, limit=limit)
