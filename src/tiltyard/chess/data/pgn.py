"""The main lines of a PGN file, as a stream.

python-chess's reader passes over words it does not know, so that the German Sf3 becomes a pawn's move, and it ends a
game at any blank line. This one leaves every word for the rules to judge, and knows each game's line.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import chess

from tiltyard.chess.data.notation import push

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
_PLAIN = str.maketrans("♔♕♖♗♘♚♛♜♝♞\u2013\u00d7", "KQRBNKQRBN-x", "♙♟")


@dataclass
class PgnGame:
    line: int
    tags: dict[str, str] = field(default_factory=dict)
    """Names are in lower case."""
    words: list[str] = field(default_factory=list)
    fault: str = ""

    def spelled(self) -> str:
        """The game as the challenge's data set spells it. Raises ValueError for a broken one."""
        if self.fault:
            raise ValueError(self.fault)
        board, words = chess.Board(), []
        for word in self.words:
            try:
                move = board.parse_san(word.translate(_PLAIN).rstrip("+#-=/±∓⩲⩱∞"))
            except ValueError:
                move = chess.Move.null()
            if not move:
                raise ValueError(
                    f"{word[:20]!r} is not a legal move in English notation at move {board.fullmove_number}"
                )
            words.append(push(board, move))
        return " ".join(words)


def read_pgn(lines: Iterable[str]) -> Iterator[PgnGame]:
    """A game ends at its result, or where the tags of the next begin."""
    game, depth, in_comment = None, 0, False
    for number, line in enumerate(lines, 1):
        if in_comment and not _NEXT_GAME.match(line):
            _, closed, line = line.partition("}")
            in_comment, line = not closed, f" {line}"
        for token in _TOKEN.finditer(line):
            tag = (token["tag"] or "").lower()
            if game and tag and (game.words or depth or in_comment or tag in game.tags):
                yield _ended(game, depth, in_comment)
                game, depth = None, 0
            in_comment = bool(token["comment"]) and not token["comment"].endswith("}")
            if token.lastgroup in (None, "comment"):
                continue
            game = game or PgnGame(number)
            if tag:
                game.tags[tag] = token["value"]
            elif token["open"] or token["close"]:
                depth += 1 if token["open"] else -1
                game.fault = "a ')' closes no variation" if depth < 0 else game.fault
            elif depth <= 0 and token["result"]:
                yield game
                game, depth = None, 0
            elif depth <= 0 and not _ASSESSMENT.fullmatch(token["word"]):
                game.words.append(token["word"])
    if game:
        yield _ended(game, depth, in_comment)


def _ended(game: PgnGame, depth: int, in_comment: bool) -> PgnGame:
    if in_comment or depth > 0:
        game.fault = f"a {'comment' if in_comment else 'variation'} is never closed"
    return game
