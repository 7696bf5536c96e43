"""A streaming reader for the main lines of a PGN file.

python-chess's reader passes over words that it does not know, so that the German Sf3 becomes a pawn's move, and it ends
a game at any blank line. This one leaves every word for the rules to judge, and knows on which line each game begins.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import chess

from tiltyard.chess.data.notation import spell_and_push

# The alternatives without a name are passed over: line comments, annotation glyphs, move numbers and "e.p.".
_TOKEN = re.compile(
    r"""\[\s*(?P<tag>\w+)\s+["“](?P<value>.{0,1000}?)["”]\s*\]
    | (?P<comment>\{[^}]*\}?)
    | (?P<result>1[-\u2013]0|0[-\u2013]1|1/2[-\u2013]1/2|½[-\u2013]½|\*)
    | (?P<open>\() | (?P<close>\))
    | ;.* | ^%.* | \$\d+ | \d+(?=[.…\s]|$) | e\.?p\b
    | (?P<word>(?:(?!e\.?p\b)[^\s{();$.…!?\ufeff\x1a])+)""",
    re.VERBOSE,
)
_NEXT_GAME = re.compile(r'\ufeff?\[Event\s+"')
# Marks that stand alone, such as +/-. Two dashes are a null move, which breaks a main line.
_ASSESSMENT = re.compile(r"(?!--$)[-+=/±∓⩲⩱∞#]+|N")
_TRAILING_MARKS = "+#-=/±∓⩲⩱∞"
_FIGURINES_TO_ASCII = str.maketrans("♔♕♖♗♘♚♛♜♝♞\u2013\u00d7", "KQRBNKQRBN-x", "♙♟")


@dataclass
class PgnGame:
    """A game's tags and main line as they were written, not yet checked against the rules."""

    line: int
    """The line of the file on which it begins."""
    tags: dict[str, str] = field(default_factory=dict)
    """Names are in lower case."""
    words: list[str] = field(default_factory=list)
    """The moves of the main line."""
    fault: str = ""
    """What is wrong with its brackets, if anything."""

    def spelled(self) -> str:
        """Return the game as the challenge's data set spells it. Raises ValueError for a broken one."""
        if self.fault:
            raise ValueError(self.fault)
        board = chess.Board()
        spellings = []
        for word in self.words:
            try:
                move = board.parse_san(word.translate(_FIGURINES_TO_ASCII).rstrip(_TRAILING_MARKS))
            except ValueError:
                move = chess.Move.null()
            if not move:
                raise ValueError(
                    f"{word[:20]!r} is not a legal move in English notation at move {board.fullmove_number}"
                )
            spellings.append(spell_and_push(board, move))
        return " ".join(spellings)


def read_pgn(lines: Iterable[str]) -> Iterator[PgnGame]:
    """Yield each game of a file. A game ends at its result, or where the tags of the next begin."""
    game = None
    variation_depth = 0
    in_comment = False
    for line_number, line in enumerate(lines, start=1):
        if in_comment and not _NEXT_GAME.match(line):
            _, closing_brace, after_comment = line.partition("}")
            in_comment = not closing_brace
            line = f" {after_comment}"  # With the space, a % here does not begin the line.

        for token in _TOKEN.finditer(line):
            tag = (token["tag"] or "").lower()
            # A tag that cannot belong to this game's header begins the next game.
            if game and tag and (game.words or variation_depth or in_comment or tag in game.tags):
                yield _ended_without_result(game, variation_depth, in_comment)
                game = None
                variation_depth = 0
            in_comment = bool(token["comment"]) and not token["comment"].endswith("}")
            if token.lastgroup in (None, "comment"):
                continue

            game = game or PgnGame(line_number)
            if tag:
                game.tags[tag] = token["value"]
            elif token["open"] or token["close"]:
                variation_depth += 1 if token["open"] else -1
                if variation_depth < 0:
                    game.fault = "a ')' closes no variation"
            elif variation_depth > 0:
                continue
            elif token["result"]:
                yield game
                game = None
                variation_depth = 0
            elif not _ASSESSMENT.fullmatch(token["word"]):
                game.words.append(token["word"])
    if game:
        yield _ended_without_result(game, variation_depth, in_comment)


def _ended_without_result(game: PgnGame, variation_depth: int, in_comment: bool) -> PgnGame:
    """Return the game, marked as broken if it ended inside brackets."""
    if in_comment:
        game.fault = "a comment is never closed"
    elif variation_depth > 0:
        game.fault = "a variation is never closed"
    return game
