"""The king of a duel whose user named none: the starting model, with worked examples from the training rows.

Anything beats a model that was never shown the task. Examples in its prompt cost no training, so they are what the
training has to improve on. An encoder has no prompt, so it stays frozen and fits a linear head to its examples.
"""

from collections.abc import Sequence
from dataclasses import replace

from tiltyard.arena.default_metric import why_only_progress
from tiltyard.arena.fairness import source_of
from tiltyard.arena.sides import DuelSetup, DuelSide
from tiltyard.contestants.language_model import LocalModel
from tiltyard.contestants.name_list import NameList
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.data.rows.row import Row, images_in, sample_of
from tiltyard.models.encoder import is_encoder
from tiltyard.models.lineage import Lineage
from tiltyard.models.load import context_length, load_config
from tiltyard.models.locate import ModelRef
from tiltyard.targets.choose import encoder_target, saved_target
from tiltyard.targets.spans import Spans

# The examples are a prefix of every prompt, so they are computed once. But each new token attends to all of them.
_MAX_EXAMPLE_TOKENS = 2048
_MAX_NAME_LIST_ROWS = 200_000
# There are up to this many examples, or one of each label if that is more.
_MAX_EXAMPLES = 32
# They are drawn from at most this many of the training rows.
_MAX_CANDIDATES = 2000
# An encoder embeds each example once, which takes a fraction of the time of one pass of training.
_MAX_ENCODER_EXAMPLES = 20_000
# The room that is kept for an answer: twice its reference, and this many tokens.
_SPARE_ANSWER_TOKENS = 16


def encoder_example_count(setup: DuelSetup) -> int:
    """Return how many training rows an encoder with no head is given, to fit its linear one."""
    return setup.settings.king_shots or min(len(setup.shot_candidates), _MAX_ENCODER_EXAMPLES)


def needs_name_list(start: ModelRef, setup: DuelSetup, target: Spans) -> bool:
    """Return whether a list of names finds these spans better than the starting model can be expected to.

    It does unless that model was trained for all of their types, or is a language model that the user prompts.
    """
    settings = setup.settings
    if not is_encoder(start) and (settings.king_system or "king_shots" in settings.model_fields_set):
        return False
    trained = encoder_target(start, settings.trust_remote_code) if is_encoder(start) else saved_target(start.folder)
    return not (isinstance(trained, Spans) and set(target.labels) <= set(trained.labels))


def name_list_king(setup: DuelSetup, trained: Sequence[Row]) -> DuelSide:
    """Return the king that lists the spans of the very rows that the challenger learnt."""
    examples = sample_of(trained, _MAX_NAME_LIST_ROWS)
    return DuelSide(NameList(examples, setup.target), setup.settings.only(AnswerSettings), examples)


def with_worked_examples(king: DuelSide, setup: DuelSetup, trained: Sequence[Row]) -> DuelSide:
    """Return the starting model's side with as many of the `trained` rows as fit before its prompts.

    It is returned as it is if the user gave --king-shots, or if examples have no place in this duel.
    """
    if not _takes_examples(king, setup):
        return king
    rows = sample_of(trained, _MAX_CANDIDATES) if setup.settings.shots_data is None else setup.shot_rows
    # An example is shown without its own instructions and tools, so they must be those of the items.
    instructions = {_instructions(row, king) for row in setup.rows}
    if len(instructions) > 1:
        return king
    suited = [row for row in rows if _instructions(row, king) in instructions and not images_in(row.messages)]
    most = max(_MAX_EXAMPLES, len(king.contestant.target.choices))
    try:
        return replace(king, shots=_those_that_fit(king, setup.rows, setup.as_shots(suited)[:most]))
    except TiltyardError:  # The king's chat template takes no such earlier turns.
        return king


def _takes_examples(king: DuelSide, setup: DuelSetup) -> bool:
    settings = setup.settings
    source = source_of(king.contestant)
    if "king_shots" in settings.model_fields_set or not (source and isinstance(king.contestant, LocalModel)):
        return False
    if setup.environments or any(row.text is not None for row in setup.rows):
        return False
    # Progress is measured from where training began, and so is a margin between two answers.
    if why_only_progress(settings, setup.rows) or setup.scorer.name in ("preference", "feedback"):
        return False
    # A model that Tiltyard has fine-tuned learnt to answer with no examples.
    return not Lineage.of(source).prompts


def _instructions(row: Row, king: DuelSide) -> str:
    """Return a hash of the tools and the system prompt under which the king would see a row."""
    system = [message["content"] for message in row.messages if message["role"] == "system"]
    return digest(row.tools, system if king.settings.system is None else None)


def _those_that_fit(king: DuelSide, items: Sequence[Row], candidates: Sequence[Row]) -> list[Row]:
    """Return the candidates, in order, that leave room for every item which the king could answer without them."""
    source = source_of(king.contestant)
    assert source and isinstance(king.contestant, LocalModel)
    renderer = king.contestant.renderer
    settings = king.settings
    limit = context_length(load_config(source, settings.trust_remote_code))
    limit = min(limit, settings.max_seq_len or limit)

    def prompt_tokens(row: Row, shots: Sequence[Row] = ()) -> int:
        asked = replace(king, shots=shots).asked(row)
        return len(renderer.prompt(asked.prompt, asked.tools, asked.where))

    def answer_tokens(row: Row) -> int:
        reference = renderer.tokenizer.encode(row.answer, add_special_tokens=False, verbose=False)
        return max(len(reference), min(settings.max_new_tokens, 2 * len(reference))) + _SPARE_ANSWER_TOKENS

    lengths = [prompt_tokens(row) + answer_tokens(row) for row in items]
    longest = max((length for length in lengths if length <= limit), default=limit)
    room = min(_MAX_EXAMPLE_TOKENS, limit - longest)

    bare_tokens = prompt_tokens(items[0])
    shots: list[Row] = []
    misses = 0
    for candidate in candidates:
        if prompt_tokens(items[0], [*shots, candidate]) - bare_tokens <= room:
            shots.append(candidate)
        elif (misses := misses + 1) == _MAX_EXAMPLES:
            break
    return shots
