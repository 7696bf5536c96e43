import json
import re

import chess
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiltyard.chess.data.notation import moves_of, normalise_game, parse_move, read_as_arena, read_as_template, spell
from tiltyard.chess.models.tokenizer import move_tokenizer, spelled_tokenizer

DIALECTS = ("dataset", "template", "arena")


@pytest.mark.parametrize(
    ("game", "ply", "spellings"),
    [
        (0, 4, ("WPe5d6(xE)", "WPe5d6(x)", "WPe5d6(x)")),
        (0, 8, ("WPc7b8(xN)", "WPc7b8=N(x)", "WPc7b8=N(x)")),
        (0, 11, ("BKe8g8(o)", "BKe8g8(o)", "BKe8g8")),
        (0, 27, ("BPd2d1(R)", "BPd2d1=R", "BPd2d1=R")),
        (1, 12, ("WKe1c1(O+)", "WKe1c1(O)", "WKe1c1(+)")),
        (2, 8, ("WPh7g8(xQ+)", "WPh7g8=Q(x+)", "WPh7g8=Q(x+)")),
        (3, 3, ("BQd8h4(+*)",) * 3),
    ],
)
def test_each_dialect_spells_the_special_moves_its_own_way(games, game, ply, spellings):
    assert tuple(spell(games[game], dialect).split()[ply] for dialect in DIALECTS) == spellings


@given(st.randoms(use_true_random=True), st.sampled_from(DIALECTS))
def test_any_game_in_any_dialect_and_order_of_flags_reads_back(games, random, dialect):
    moves = random.choice(games)
    text = re.sub(r"(?<=\()[^)]+", lambda flags: "".join(random.sample(flags[0], len(flags[0]))), spell(moves, dialect))
    assert moves_of(text) == moves
    assert normalise_game(text) == spell(moves)


@given(st.lists(st.from_regex(r"[WB][PNK][a-i][1-9][a-h][1-8](=[QK])?(\([x+Q]\))?", fullmatch=True) | st.text()))
def test_any_text_is_a_legal_game_or_a_value_error(words):
    board = chess.Board()
    try:
        game = normalise_game(" ".join(words))
    except ValueError:
        return
    assert len([board.push_uci(move.uci()) for move in moves_of(game)]) == len(" ".join(words).split())


@pytest.mark.parametrize("last", ["WKe1h1", "BKe1g1", "WQe1g1", "WPa2a3=Q", "WPa2a2"])
def test_a_move_with_the_wrong_piece_or_squares_is_refused(last):
    opening = "WPe2e4 BPe7e5 WNg1f3 BNb8c6 WBf1c4 BBf8c5"
    assert normalise_game(f"{opening} WKe1g1").endswith("WKe1g1(o)")
    with pytest.raises(ValueError):
        normalise_game(f"{opening} {last}")


@pytest.mark.parametrize(
    ("text", "arena", "template"),
    [
        ("WPe2e4", "e2e4", "e2e4"),
        ("WPe2e4 BPe7e5", "e2e4b", "e2e4"),
        ("WPg7g8=Q(+)", "g7g8q", "g7g8q"),
        ("WPg7h8(xN)", "g7h8n", "g7h8"),
        ("WPe2", None, None),
    ],
)
def test_the_evaluators_read_text_with_their_own_faults(text, arena, template):
    assert (read_as_arena(text)[0], read_as_template(text)[0]) == (arena, template)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_spelled_tokenizer_closes_every_move_and_each_survives_both_evaluators(games, dialect):
    tokenizer = spelled_tokenizer()
    assert tokenizer.encode("[BOS]").tokens == ["[BOS]", " "]
    for moves in games:
        encoded = tokenizer.encode(f"[BOS] {spell(moves, dialect)} \n")
        assert "[UNK]" not in encoded.tokens
        first, *words, last = tokenizer.decode(encoded.ids).split(" ")
        assert first == last == ""
        for read in (read_as_arena, read_as_template):
            assert [read(word)[0] for word in words] == [move.uci() for move in moves]
        assert [word.endswith("(+)") for word in words] == ["+" in word for word in spell(moves, dialect).split()]


def test_the_move_vocabulary_is_the_most_frequent_moves_after_four_special_tokens():
    tokenizer = move_tokenizer(["WPd2d4 BPe7e5", "WPe2e4 BPe7e5", "WPe2e4 BPe7e5"], 6)
    assert tokenizer.get_vocab() == {"[PAD]": 0, "[BOS]": 1, "[EOS]": 2, "[UNK]": 3, "BPe7e5": 4, "WPe2e4": 5}
    assert tokenizer.encode("[BOS] WPd2d4 BPe7e5").ids == [1, 3, 4]


def test_the_move_tokenizer_takes_the_arenas_dialect_and_its_moves_survive_the_reply(games):
    tokenizer = move_tokenizer(map(spell, games[:4]), 1200)
    for moves in games[:4]:
        ids = tokenizer.encode(spell(moves, "arena")).ids
        assert list(map(tokenizer.id_to_token, ids)) == spell(moves).replace("WPe5d6(xE)", "WPe5d6(x)").split()
        read = [read_as_arena(tokenizer.decode(ids[ply:]))[0] for ply in range(len(moves))]
        assert read == [move.uci() for move in moves]


def test_the_challenges_own_lines_and_vocabulary_are_spelled_as_here(shared):
    lines = (shared / "chess_challenge/dataset_lines.txt").read_text().splitlines()
    assert [normalise_game(line) for line in lines] == lines
    words = list(json.loads((shared / "chess_challenge/example_vocab.json").read_text()))[4:]
    assert [parse_move(word)[1].uci()[:4] for word in words] == [word[2:6] for word in words]
