"""The four functions with which a researcher writes a method that Tiltyard lacks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import Field
from torch import Tensor

from tiltyard.contestants.language_model import LocalModel
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.errors import TiltyardError, suggest
from tiltyard.core.hashing import digest
from tiltyard.core.plugins import code_hash
from tiltyard.data.rendering.examples import Example, fit_any, uses_tools
from tiltyard.data.rendering.template import keeps_tools
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import ReadSettings, RenderSettings
from tiltyard.engine.load import open_renderer, open_trainable
from tiltyard.engine.model import LanguageModel, by_side
from tiltyard.environments.episodes import play
from tiltyard.methods.finetune import finetuning
from tiltyard.methods.row_loss import RowLoss
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.models.load import context_length
from tiltyard.models.locate import locate
from tiltyard.models.settings import TrainableSettings
from tiltyard.training.job import TrainResult, fit


class _Loading(RenderSettings, TrainableSettings):
    seed: int = Field(0, ge=0)


@dataclass
class Sampled:
    text: str
    cut_short: bool
    ids: list[int]
    """They end with the stop token, unless the answer was cut short."""
    logprobs: list[float]
    """Of each token, at the sampling temperature, or at 1 if that is 0."""


def load(model: str | Path, **options: Any) -> LanguageModel:
    """A torch module, as `sft` would start to train it: with a new LoRA adapter or, given `full=True`, whole.

    Options are `tiltyard sft`'s flags for loading, the adapter, memory and the chat template, and `seed`.
    """
    settings, start = _Loading.parse(options), locate(model)
    if settings.max_seq_len:
        raise TiltyardError("max_seq_len is for `train` and `sample`. Give it to them.")
    return open_trainable(start, open_renderer(start, settings, settings.trust_remote_code), settings, settings.seed)


def logprobs(model: LanguageModel, rows: Any) -> list[list[Tensor]]:
    """For each row, a differentiable tensor of its answer's token log-probabilities; for a pair, two: chosen, rejected.

    `rows` are those that a loss was given, or any data that `sft` or `dpo` reads. All go into one prefix tree.
    """
    if not (isinstance(rows, Sequence) and all(isinstance(row, Example) for row in rows)):
        rows = [_whole(row, model) for row in _read(rows, model)]
    parts = iter(model([branch for row in rows for branch in row.branches]).logprobs)
    return [by_side(row, parts) for row in rows]


def sample(model: LanguageModel, prompts: Any, **options: Any) -> list[Sampled]:
    """An answer to each prompt, in order, from the weights as they are now.

    A prompt is a text, a list of messages, a row of data, or a row that a loss was given. Options are
    `max_new_tokens`, `temperature`, `top_k`, `top_p`, `max_seq_len` and `seed`, as for `tiltyard predict`.
    """
    for key in options.keys() - (known := {"max_new_tokens", "temperature", "top_k", "top_p", "max_seq_len", "seed"}):
        raise TiltyardError(f"sample: unknown key {key!r}. {suggest(key, known)}")
    settings, given = AnswerSettings.parse(options), [prompts] if isinstance(prompts, str | Mapping) else prompts
    given = [{"prompt": one} if isinstance(one, str | list) else one for one in given]
    rows = [one.row if isinstance(one, Example) else _read([one], model)[0] for one in given]
    # Seeded by the prompt and not its place, so that how a step is cut into batches changes no sample.
    repeats = defaultdict[str, Iterator[int]](count)
    seeds = [(settings.seed, row.prompt_key, next(repeats[row.prompt_key])) for row in rows]
    episodes = sorted(play(LocalModel(model, settings, measure=True), rows, seeds), key=lambda one: one.index)
    for episode in (one for one in episodes if one.error):
        raise TiltyardError(f"Prompt {episode.index + 1} leaves no room for an answer. Shorten it.")
    return [Sampled(one.text or "", one.cut_short, one.ids, one.logprobs) for done in episodes for one in done.answers]


def train(
    model: str | Path, data: Any, out: str | Path, *, loss: Callable[..., Any], pairs: bool = False, **options: Any
) -> TrainResult:
    """Fine-tune with your own loss, then duel `model` on held-out rows. Options are `tiltyard sft`'s flags.

    `loss(model, rows)` returns a tensor with one loss for each row, or that and a dict of such tensors to log. A step
    minimises their mean. With `pairs`, rows are preference pairs, and defaults are `dpo`'s.

    Two more parameters are filled in if the loss has them, with no default. `reference` is the starting model's summed
    log-probabilities, shaped [row, side]. `mean_length` is the step's mean number of trained tokens in a row's first
    side: dividing a row's sum by it gives a mean over tokens.
    """
    given = {"model": model, "data": data, "out": out, **({"metric": "preference"} if pairs else {}), **options}
    settings = FinetuneSettings.parse(given)
    job = finetuning("custom", settings, lambda loaded, rows: RowLoss(loss, loaded, rows.train, rows.curve), pairs)
    return fit(replace(job, hashes=job.hashes | {"loss function": digest(code_hash(loss), pairs)}))


def _read(source: Any, model: LanguageModel) -> list[Row]:
    rows = read_rows(source, ReadSettings(), dropped := ReadReport())
    if dropped.counts:  # Results go by position, so none may be missing.
        raise TiltyardError(f"There is {dropped.lines()[0]}. Remove it.")
    if uses_tools(rows) and not keeps_tools(model.renderer.tokenizer, model.renderer.template):
        raise TiltyardError("The chat template drops tool calls. Load the model with chat_template='builtin'.")
    return rows


def _whole(row: Row, model: LanguageModel) -> Example:
    example = fit_any(row, model.renderer, context_length(model.config))
    if isinstance(example, str) or example.shortened:
        raise TiltyardError(f"{row.where} is a row {example if isinstance(example, str) else 'too long'}. Remove it.")
    return example
