"""The two tokenizers: one spells a move in parts, and the other has a token for each frequent move.

Both are saved as plain tokenizer.json files, which need no code to load. Both accept all three dialects of the
challenge's notation, by rewriting the text with regular expressions first.
"""

from collections import Counter
from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tiltyard.chess.models.model import SPACE_ID, TOKENS
from tiltyard.chess.models.squares import CELL_TOKENS

SPECIAL_TOKENS = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), TOKENS, strict=False))
_PROMOTION_PIECES = "NBRQ"
_CASTLING_FLAGS = {"Ke1g1": "o", "Ke8g8": "o", "Ke1c1": "O", "Ke8c8": "O"}


def spelled_tokenizer(set_ups: bool = False) -> Tokenizer:
    """Return the tokenizer that spells every move: `WP` `g7` `g8` `=Q` `(+)` and a space.

    With `set_ups`, it also has the tokens for the squares of a set-up position.
    """
    # A promotion moves out of the brackets: (xQ) becomes =Q(xQ).
    rewrites = [(rf"\((?=[^()]*{piece})", f"={piece}(") for piece in _PROMOTION_PIECES]
    rewrites += [
        (r"\([^()+*]*\)", ""),  # Flags without a check are dropped,
        (r"\([^()]*\)", "(+)"),  # and of the others only the check is kept.
        (r"\s+", " "),
        (r" \z", ""),
    ]
    tokens = TOKENS
    token_pattern = r"[WB][PNBRQK]|[a-h][1-8]|=[NBRQ]|\(\+\)| "
    if set_ups:
        tokens = TOKENS + CELL_TOKENS
        token_pattern = f"<.0?>|{token_pattern}"

    tokenizer = _word_level(tokens, rewrites)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(token_pattern), "isolated")
    # The arena's prompt ends without a space, and a space written first is an empty move. So encoding adds that space.
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A close", special_tokens=[{"id": "close", "ids": [SPACE_ID], "tokens": [" "]}]
    )
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def move_tokenizer(games: Iterable[str], size: int) -> Tokenizer:
    """Return the template's tokenizer, of the most frequent moves. Rarer ones are [UNK], and cannot be played."""
    counts = Counter(word for game in games for word in game.split())
    frequent_moves = [word for word, _ in counts.most_common(size - len(SPECIAL_TOKENS))]

    # The evaluators' spellings become the data set's: =Q(x) becomes (xQ), and castling gets its flag.
    rewrites = []
    for piece in _PROMOTION_PIECES:
        rewrites.append((rf"={piece}\(x", f"(x{piece}"))
        rewrites.append((rf"={piece}\(", f"({piece}"))
        rewrites.append((f"={piece}", f"({piece})"))
    rewrites += [(rf"{move}(?!\()", f"{move}({flag})") for move, flag in _CASTLING_FLAGS.items()]
    rewrites += [(rf"{move}\(\+", f"{move}({flag}+") for move, flag in _CASTLING_FLAGS.items()]

    tokenizer = _word_level([*SPECIAL_TOKENS.values(), *frequent_moves], rewrites)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # The arena looks three characters past a move for a promotion, and would take the B of Black's reply for a bishop.
    # Each last character has a rule of its own, since older versions of tokenizers ignore an empty match.
    add_spaces = [decoders.Replace(Regex(rf"[{last}]\z"), f"{last}   ") for last in "12345678)"]
    tokenizer.decoder = decoders.Sequence([*add_spaces, decoders.Fuse()])
    return tokenizer


def _word_level(tokens: list[str], rewrites: list[tuple[str, str]]) -> Tokenizer:
    """Return a tokenizer with a fixed vocabulary, which first applies each (pattern, replacement) in turn."""
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(Regex(old), new) for old, new in rewrites])
    return tokenizer
