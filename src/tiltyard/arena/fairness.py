"""What keeps a king from a fair attempt at every item. A cause comes with its remedy."""

from collections.abc import Iterable

from transformers.modeling_utils import load_state_dict

from tiltyard.arena.sides import DuelSide
from tiltyard.contestants.contestant import Contestant
from tiltyard.contestants.language_model import LocalModel
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows.row import Row
from tiltyard.models.lineage import Lineage
from tiltyard.models.locate import ModelRef, matching, weights_sample


def source_of(contestant: Contestant) -> ModelRef | None:
    source = getattr(contestant, "source", None)
    return source if isinstance(source, ModelRef) else None


def is_weakest(challenger: DuelSide, king: DuelSide, rows: Iterable[Row], began_as_king: bool, plays: bool) -> bool:
    """Whether the king is the challenger's starting model, with no instruction and no example."""
    ours, theirs = source_of(challenger.contestant), source_of(king.contestant)
    told = king.settings.system or king.shots or any(one["role"] == "system" for row in rows for one in row.messages)
    if told or not ours or not theirs or king.contestant.kind != "model":
        return False
    if plays and Lineage.of(theirs).prompts:  # A warm start is the fair opponent of what RL made of it.
        return False
    began = not theirs.base and Lineage.read(ours.folder).base
    return began_as_king or (bool(began) and began == weights_sample(theirs.folder))


def broken_weights(model: ModelRef) -> str | None:
    """The files are read, since a fault that only some tokens reach passes every quick test."""
    for folder in dict.fromkeys([model.folder, model.weights.folder]):
        for file in matching(folder, ("*model*.safetensors",)) or matching(folder, ("*model*.bin",)):
            for name, tensor in load_state_dict(str(file)).items():
                if not all(part.float().isfinite().all() for part in tensor.flatten().split(2**24)):
                    return f"its weights hold NaN or infinity, in {name}. Fetch or train it again."
    return None


def foreign_template(king: LocalModel, rows: Iterable[Row]) -> str | None:
    if not king.settings.chat_template or not king.renderer.tokenizer.chat_template:
        return None
    unforced = king.settings.model_copy(update={"chat_template": None})
    own, forced = LocalModel(king.source, unforced, king.tools).renderer, king.renderer
    try:
        if all(own.prompt(row.prompt, row.tools) == forced.prompt(row.prompt, row.tools) for row in rows):
            return None
    except TiltyardError:
        return "its own chat template refuses these rows, so it was given another. Choose a king that can read them."
    return "it was given a chat template that is not its own. Leave out --chat-template, and each side uses its own."
