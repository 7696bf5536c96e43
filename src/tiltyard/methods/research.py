"""The four functions with which a researcher writes a method that Tiltyard lacks.

`train` runs the usual job around any loss. That loss calls `logprobs`, and perhaps `sample`. `load` gives a model to
those who write their own loop.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import Field
from torch import Tensor

from tiltyard.contestants.language_model import LocalModel
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.errors import TiltyardError, suggest
from tiltyard.core.hashing import digest
from tiltyard.core.plugins import code_hash
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.examples import Example, encode_any, uses_tools
from tiltyard.data.rendering.template import keeps_tools
from tiltyard.data.rows.layouts import read_rows
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import ReadSettings, RenderSettings
from tiltyard.engine.load import open_renderer, open_trainable
from tiltyard.engine.model import LanguageModel, by_side
from tiltyard.environments.episodes import play
from tiltyard.methods.finetune import finetuning_job
from tiltyard.methods.prepare import Prepared
from tiltyard.methods.row_loss import RowLoss
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.models.load import context_length
from tiltyard.models.locate import locate
from tiltyard.models.settings import TrainableSettings
from tiltyard.training.job import TrainResult, fit

_SAMPLE_OPTIONS = {"max_new_tokens", "temperature", "top_k", "top_p", "max_seq_len", "seed"}


class _LoadOptions(RenderSettings, TrainableSettings):
    """The options of `load`."""

    seed: int = Field(0, ge=0)


@dataclass
class Sampled:
    """An answer that `sample` drew."""

    text: str
    cut_short: bool
    ids: list[int]
    """The answer's tokens. They end with the stop token, unless the answer was cut short."""
    logprobs: list[float]
    """Each token's log-probability, at the sampling temperature, or at 1 if that is 0."""


def load(model: str | Path, **options: Any) -> LanguageModel:
    """Return a torch module, as `sft` would start to train it: with a new LoRA adapter or, given `full=True`, whole.

    Options are `tiltyard sft`'s flags for loading, the adapter, memory and the chat template, and `seed`.
    """
    settings = _LoadOptions.parse(options)
    start = locate(model)
    if settings.max_seq_len:
        raise TiltyardError("max_seq_len is for `train` and `sample`. Give it to them.")
    renderer = open_renderer(start, settings, settings.trust_remote_code)
    return open_trainable(start, renderer, settings, settings.seed)


def logprobs(model: LanguageModel, rows: Any) -> list[list[Tensor]]:
    """Return the log-probabilities of each row's answer, as differentiable tensors shaped [token].

    A row has a list of one such tensor, and a pair has two: chosen, then rejected. `rows` are those that a loss was
    given, or any data that `sft` or `dpo` reads. All go into one prefix tree.
    """
    if isinstance(rows, Sequence) and all(isinstance(row, Example) for row in rows):
        examples = rows
    else:
        examples = [_uncut_example(row, model) for row in _read_every_row(rows, model)]
    branches = [branch for example in examples for branch in example.branches]
    branch_logprobs = iter(model(branches).logprobs)
    return [by_side(example, branch_logprobs) for example in examples]


def sample(model: LanguageModel, prompts: Any, **options: Any) -> list[Sampled]:
    """Return an answer to each prompt, in order, from the weights as they are now.

    A prompt is a text, a list of messages, a row of data, or a row that a loss was given. Options are
    `max_new_tokens`, `temperature`, `top_k`, `top_p`, `max_seq_len` and `seed`, as for `tiltyard predict`.
    """
    for key in options:
        if key not in _SAMPLE_OPTIONS:
            raise TiltyardError(f"sample: unknown key {key!r}. {suggest(key, _SAMPLE_OPTIONS)}")
    settings = AnswerSettings.parse(options)
    if isinstance(prompts, str | Mapping):
        prompts = [prompts]
    rows = [_as_row(prompt, model) for prompt in prompts]

    # A seed comes from the prompt and not its position, so that how a step is cut into batches changes no sample.
    seeds = []
    repeats = Counter[str]()
    for row in rows:
        seeds.append((settings.seed, row.prompt_key, repeats[row.prompt_key]))
        repeats[row.prompt_key] += 1

    episodes = play(LocalModel(model, settings, measure=True), rows, seeds)
    samples = []
    for episode in sorted(episodes, key=lambda episode: episode.index):
        if episode.error:
            raise TiltyardError(f"Prompt {episode.index + 1} leaves no room for an answer. Shorten it.")
        for answer in episode.answers:
            samples.append(Sampled(answer.text or "", answer.cut_short, answer.ids, answer.logprobs))
    return samples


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
    settings = FinetuneSettings.parse({"model": model, "data": data, "out": out, **options})
    if pairs:
        settings = settings.with_defaults(metric="preference")

    def build_objective(loaded: LanguageModel, prepared: Prepared) -> RowLoss:
        return RowLoss(loss, loaded, prepared.train, prepared.curve)

    job = finetuning_job("custom", settings, build_objective, pairs)
    # A run does not resume under a loss that has been edited.
    hashes = job.hashes | {"loss function": digest(code_hash(loss), pairs)}
    return fit(replace(job, hashes=hashes))


def _as_row(prompt: Any, model: LanguageModel) -> Row:
    if isinstance(prompt, Example):
        return prompt.row
    if isinstance(prompt, str | list):
        prompt = {"prompt": prompt}
    return _read_every_row([prompt], model)[0]


def _read_every_row(source: Any, model: LanguageModel) -> list[Row]:
    """Return the rows of `source`. Results go by position, so a row that would be dropped is an error."""
    dropped = ReadReport()
    rows = read_rows(source, ReadSettings(), dropped)
    if dropped.counts:
        raise TiltyardError(f"There is {dropped.lines()[0]}. Remove it.")
    if uses_tools(rows) and not keeps_tools(model.renderer.tokenizer, model.renderer.template):
        raise TiltyardError("The chat template drops tool calls. Load the model with chat_template='builtin'.")
    return rows


def _uncut_example(row: Row, model: LanguageModel) -> Example:
    """Return a row as tokens. One that would be dropped or shortened is an error."""
    example = encode_any(row, model.renderer, context_length(model.config))
    if isinstance(example, str):
        raise TiltyardError(f"{row.where} is a row {example}. Remove it.")
    if example.shortened:
        raise TiltyardError(f"{row.where} is a row too long. Remove it.")
    return example
