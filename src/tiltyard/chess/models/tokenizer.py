"""Two tokenizers, both plain tokenizer.json files that accept all three dialects and need no code to load."""

from collections import Counter
from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tiltyard.chess.models.model import CLOSE, TOKENS
from tiltyard.chess.models.squares import CELL_TOKENS

SPECIAL = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), TOKENS, strict=False))


def spelled_tokenizer(set_ups: bool = False) -> Tokenizer:
    """A move is its piece, its two squares, any promotion, any check, and a space: `WP` `g7` `g8` `=Q` `(+)` ` `.

    The arena's prompt ends without a space, and a space written first is an empty move. So encoding adds the last one.
    """
    promotions = [(rf"\((?=[^()]*{piece})", f"={piece}(") for piece in "NBRQ"]
    flags = [(r"\([^()+*]*\)", ""), (r"\([^()]*\)", "(+)")]
    tokenizer = _word_level(TOKENS + CELL_TOKENS * set_ups, [*promotions, *flags, (r"\s+", " "), (r" \z", "")])
    token = r"<.0?>|" * set_ups + r"[WB][PNBRQK]|[a-h][1-8]|=[NBRQ]|\(\+\)| "
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(token), "isolated")
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A close", special_tokens=[{"id": "close", "ids": [CLOSE], "tokens": [" "]}]
    )
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def move_tokenizer(games: Iterable[str], size: int) -> Tokenizer:
    """The template's: a token for each of the most frequent moves. Rarer ones are [UNK], and cannot be played."""
    counts = Counter(word for game in games for word in game.split())
    starts = ((r"\(x", "(x{}"), (r"\(", "({}"), ("", "({})"))
    promotions = [(f"={piece}{old}", new.format(piece)) for piece in "NBRQ" for old, new in starts]
    kings = {"Ke1g1": "o", "Ke8g8": "o", "Ke1c1": "O", "Ke8c8": "O"}
    castles = [(rf"{king}(?!\()", f"{king}({flag})") for king, flag in kings.items()]
    castles += [(rf"{king}\(\+", f"{king}({flag}+") for king, flag in kings.items()]
    words = [word for word, _ in counts.most_common(size - len(SPECIAL))]
    tokenizer = _word_level([*SPECIAL.values(), *words], promotions + castles)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # The arena looks three characters past a move for a promotion, and would take the B of Black's reply for a bishop.
    # Each last character has a rule of its own, since older versions of tokenizers ignore an empty match.
    spaced = [decoders.Replace(Regex(rf"[{last}]\z"), f"{last}   ") for last in "12345678)"]
    tokenizer.decoder = decoders.Sequence([*spaced, decoders.Fuse()])
    return tokenizer


def _word_level(tokens: list[str], rewrites: list[tuple[str, str]]) -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel({token: number for number, token in enumerate(tokens)}, "[UNK]"))
    tokenizer.add_special_tokens(list(SPECIAL.values()))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(Regex(old), new) for old, new in rewrites])
    return tokenizer
