"""Whether the king had a fair attempt. Beating a king that was broken or held back proves nothing.

A *hindrance* holds the king back on one item, and is a flag of that outcome. The functions here find what spoils every
item at once. Each cause comes with its remedy, which the verdict quotes.
"""

from collections.abc import Iterable

from transformers.modeling_utils import load_state_dict

from tiltyard.arena.sides import DuelSide
from tiltyard.arena.task import CUT_SHORT, FAILED, REFUSED, TOO_LONG, TRUNCATED
from tiltyard.contestants.contestant import NOT_LOGGED, Contestant
from tiltyard.contestants.language_model import LocalModel
from tiltyard.core.console import counted
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows.row import Row
from tiltyard.environments.episodes import OUT_OF_TURNS, TIMED_OUT
from tiltyard.models.lineage import Lineage
from tiltyard.models.locate import ModelRef, matching, weights_sample

BROKEN_WEIGHTS = "broken weights"
WEAKEST_KING_REMARK = (
    "The king is the starting model with no prompt of its own, which is the weakest comparison. "
    "Name what you run today with --king, or prompt it with --king-system and --king-shots."
)

_NAME_THE_KING = "Name what you run today with --king."
_TOO_LONG_REMEDY = "Raise --max-seq-len, or use rows that fit its context."
_REMEDIES = {
    BROKEN_WEIGHTS: "Fetch or train it again.",
    CUT_SHORT: "Raise --max-new-tokens or, if the limit is part of the task, pass --strict-length.",
    OUT_OF_TURNS: "Raise --max-turns or, if the limit is part of the task, pass --strict-length.",
    TIMED_OUT: "Raise --tool-seconds or, if the limit is part of the task, pass --strict-length.",
    TRUNCATED: "Leave out --max-seq-len or, if the limit is part of the task, pass --strict-length.",
    REFUSED: "Choose a king that answers these rows, or leave them out.",
    FAILED: "Repeat the command, which asks for those again.",
    NOT_LOGGED: "Fill in its column, or leave those rows out.",
    TOO_LONG: _TOO_LONG_REMEDY,
    "rows too long": _TOO_LONG_REMEDY,
}
_LIMIT_FLAGS = (CUT_SHORT, OUT_OF_TURNS, TIMED_OUT, TRUNCATED)
# Weights are checked in float32, this many at a time, so that a large tensor is never copied whole.
_CHUNK_SIZE = 2**24


def text_hindrances(strict_length: bool, limits_king: bool = False) -> dict[str, str]:
    """Return the flags that hinder a king in a duel on text, each with its remedy.

    With `strict_length`, the limits on tokens, turns and time are part of the task, so reaching one is no hindrance.
    Nor is a truncated text unless the duel `limits_king` by --max-seq-len: a king's own limit is a part of that king.
    """
    excused = set(_LIMIT_FLAGS if strict_length else ())
    if not limits_king:
        excused.add(TRUNCATED)
    return {flag: remedy for flag, remedy in _REMEDIES.items() if flag not in excused}


def source_of(contestant: Contestant) -> ModelRef | None:
    """Return where a contestant's weights are, or None if it has none here, as an endpoint or a function has not."""
    source = getattr(contestant, "source", None)
    return source if isinstance(source, ModelRef) else None


def is_unprompted_start(king: DuelSide, challenger: DuelSide, rows: Iterable[Row], king_is_start: bool) -> bool:
    """Return whether the king is the challenger's starting model, with no system prompt and no worked example.

    `king_is_start` is true where the caller knows the first half. Otherwise the challenger's lineage tells.
    """
    rows_have_system = any(message["role"] == "system" for row in rows for message in row.messages)
    if king.settings.system or king.shots or rows_have_system:
        return False
    king_source = source_of(king.contestant)
    challenger_source = source_of(challenger.contestant)
    if not king_source or not challenger_source or king.contestant.kind != "model":
        return False
    if king_is_start:
        return True
    if king_source.base:  # The king is an adapter.
        return False
    start_weights = Lineage.read(challenger_source.folder).base
    return bool(start_weights) and start_weights == weights_sample(king_source.folder)


def describe_prompted_start(king: DuelSide) -> str:
    """Return a remark that says what a closing duel's king is, when that was made from the training rows."""
    if king.contestant.kind == "list":
        return f"The king is a list of the names in {counted(len(king.shots), 'row')}. {_NAME_THE_KING}"
    made_of = f"with {counted(len(king.shots), 'worked example')}"
    if king.contestant.kind == "encoder":
        made_of = f"frozen, with a linear head that was fitted to {counted(len(king.shots), 'row')}"
    return f"The king is the starting model, {made_of}. {_NAME_THE_KING}"


def broken_weights(model: ModelRef) -> str | None:
    """Return a cause and its remedy if a model's weights hold NaN or infinity, and otherwise None.

    The files are read whole, since a fault that only some tokens reach passes every quick test.
    """
    # An adapter has its own folder and its base's. For any other model the two are one.
    for folder in dict.fromkeys([model.folder, model.weights.folder]):
        files = matching(folder, ("*model*.safetensors",)) or matching(folder, ("*model*.bin",))
        for file in files:
            for name, tensor in load_state_dict(str(file)).items():
                if not all(chunk.float().isfinite().all() for chunk in tensor.flatten().split(_CHUNK_SIZE)):
                    return f"its weights hold NaN or infinity, in {name}. Fetch or train it again."
    return None


def foreign_template(king: LocalModel, rows: Iterable[Row]) -> str | None:
    """Return a cause and its remedy if --chat-template renders these rows unlike the king's own, and otherwise None."""
    if not king.settings.chat_template or not king.renderer.tokenizer.chat_template:
        return None
    native = LocalModel(king.source, king.settings.changed(chat_template=None), king.tools).renderer
    forced = king.renderer
    try:
        if all(native.prompt(row.prompt, row.tools) == forced.prompt(row.prompt, row.tools) for row in rows):
            return None
    except TiltyardError:
        return "its own chat template refuses these rows, so it was given another. Choose a king that can read them."
    return "it was given a chat template that is not its own. Leave out --chat-template, and each side uses its own."
