"""Which candidates `auto` races, from the cheapest up. That follows from the task, the language and the hardware."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from tiltyard.core.console import silenced
from tiltyard.core.errors import TiltyardError
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.layouts import stream_rows
from tiltyard.data.rows.row import Row
from tiltyard.methods.logged_rows import for_a_head, is_log
from tiltyard.methods.readability import MULTILINGUAL_ENCODER, readability
from tiltyard.methods.run_task import with_known_task
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.models.encoder import is_encoder
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.load import load_tokenizer
from tiltyard.models.locate import locate
from tiltyard.models.ngrams import BLANK_MODEL
from tiltyard.targets.choose import target_from_rows
from tiltyard.targets.target import Head, Target

SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LARGE_ENCODER = "sentence-transformers/all-mpnet-base-v2"
# It sees capitals, unlike the encoders above, and has already learnt to find people, places and organisations.
LARGE_ENCODER_OF_SPANS = "dslim/distilbert-NER"
COST_OF_LARGE = {LARGE_ENCODER: 7, LARGE_ENCODER_OF_SPANS: 3}
"""About how many times as long each takes as the small encoder."""
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LANGUAGE_MODEL_ON_A_GPU = "Qwen/Qwen3-0.6B"

_KINDS: tuple[Literal["frozen", "fine-tuned"], ...] = ("frozen", "fine-tuned")
# The first rows usually show a task that has a head. Otherwise it takes as many as `infer_task` reads.
_FIRST_ROWS = 1000
_MOST_ROWS = 50_000


@dataclass(frozen=True)
class Candidate:
    """One model to try."""

    name: str
    """The name of its folder."""
    title: str
    kind: Literal["n-grams", "frozen", "fine-tuned", "combined"]
    size: int
    """How much it costs to run: 0 for n-grams, 1 for a small pretrained model, and 2 for a larger one."""
    model: str = ""
    """The pretrained model that it starts from."""
    part: str = ""
    """For a combined model, the name of the candidate that joins the n-grams."""


NGRAMS = Candidate("n-grams", "n-grams", "n-grams", size=0)
NGRAMS_OF_A_SAMPLE = Candidate("n-grams-of-a-sample", "n-grams of a sample of the rows", "n-grams", size=0)
"""It comes first where the rows are so many that the n-grams of all of them take more than seconds."""


def first_model(settings: FinetuneSettings, named: str | None) -> str:
    """Return the model that the rows are first prepared for. Where n-grams can do the task, that needs no download.

    `named` is the user's --model. Nothing is said of the rows here, since `prepare` reads them again.
    """
    if named and not is_encoder(locate(named)):
        return named
    rows, target = _glance(settings, _FIRST_ROWS, for_encoder=bool(named))
    if not (target and target.head()):
        rows, target = _glance(settings, _MOST_ROWS, for_encoder=bool(named))
    if target is None:
        return str(BLANK_MODEL)
    head = target.head()
    if head is None:
        on_gpu = choose_hardware(settings.cpu, settings.precision).device.type == "cuda"
        return named or (LANGUAGE_MODEL_ON_A_GPU if on_gpu else LANGUAGE_MODEL)
    return (named or small_encoder_for(rows)) if head.per_token else str(BLANK_MODEL)


def _glance(settings: FinetuneSettings, count: int, for_encoder: bool) -> tuple[list[Row], Target | None]:
    """Return the first rows, and the target that they show. It is None if they cannot be read, or show none."""
    with silenced(), suppress(TiltyardError):
        rows = list(islice(stream_rows(settings.data, settings, ReadReport(quiet=True)), count))
        if is_log(rows):
            rows, _ = for_a_head(rows, settings.job, ReadReport(quiet=True))
        # With no answers an encoder's reader looks harder for them, and with just one it says that more are needed.
        if len({row.answer for row in rows if row.has_answer}) > 1:
            return rows, target_from_rows(rows, with_known_task(settings, for_encoder), for_encoder)
    return [], None


def small_encoder_for(rows: Sequence[Row]) -> str:
    """Return the English encoder if its tokenizer can read the rows, and otherwise the multilingual one."""
    is_readable = readability(load_tokenizer(locate(SMALL_ENCODER)), rows).fault is None
    return SMALL_ENCODER if is_readable else MULTILINGUAL_ENCODER


def pretrained_lineup(model: str, head: Head | None, may_grow: bool) -> list[Candidate]:
    """Return the candidates that start from `model`, and from a larger model too if the race `may_grow`.

    With no `head`, the model is a language model.
    """
    if head is None:
        return [Candidate("fine-tuned", f"fine-tuned {_short_name(model)}", "fine-tuned", size=1, model=model)]
    models = [model]
    if may_grow and model == SMALL_ENCODER:
        models.append(LARGE_ENCODER_OF_SPANS if head.per_token else LARGE_ENCODER)

    candidates = []
    for size, name in enumerate(models, start=1):
        # A frozen encoder is poor at spans. The small one is there only so that a model is on disk within seconds.
        for kind in _KINDS[1:] if head.per_token and size > 1 else _KINDS:
            alone = Candidate(kind if size == 1 else f"large-{kind}", f"{kind} {_short_name(name)}", kind, size, name)
            candidates.append(alone)
            if not head.per_token:
                title = f"{alone.title} + n-grams"
                candidates.append(Candidate(f"{alone.name}-with-n-grams", title, "combined", size, name, alone.name))
    return candidates


def _short_name(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2]
