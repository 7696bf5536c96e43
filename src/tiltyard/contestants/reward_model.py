"""A reward model, which gives an answer to a prompt one number.

Any encoder or language model with a one-label classification head will do, whichever tool trained it. `RewardModel` is
what metrics and rewards call. `RewardContestant` lets it answer with a score in `predict`, `serve` and duels.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from tiltyard.contestants.encoder import encoder_renderer, in_batches
from tiltyard.contestants.label_scoring import LabelPicker, require_finite
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rendering.encoder_renderer import EncoderRenderer, conversation_texts
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.row import Message, Row, as_prompt, images_in, message_text
from tiltyard.data.rows.text_pairs import split_pair
from tiltyard.engine.encoder.probe import with_fast_path
from tiltyard.engine.kernels.products import FastProducts
from tiltyard.engine.load import open_renderer
from tiltyard.models.adapters import Adapter
from tiltyard.models.encoder import Encoder, head_labels, is_encoder
from tiltyard.models.hardware import Hardware, choose_hardware
from tiltyard.models.load import context_length, explained, load_config
from tiltyard.models.locate import ModelRef, read_json
from tiltyard.models.stock import load_pretrained
from tiltyard.targets.score import SCORE_OUTPUT, Score


def is_reward_model(model: ModelRef, trust_remote_code: bool = False) -> bool:
    """Return whether a model gives one number, other than an encoder that `sft` has trained on scores or on one tag."""
    if _adapter_brings_head(model):
        return True
    config = read_json(model.weights.folder / "config.json")
    if not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        return False
    labels = head_labels(model, trust_remote_code)
    is_from_sft = labels == (SCORE_OUTPUT,) or config.get("problem_type") == "multi_label_classification"
    return len(labels) == 1 and not (is_encoder(model) and is_from_sft)


def reward_renderer(model: ModelRef, settings: AnswerSettings, tools: bool = False) -> Renderer:
    """Return the renderer that turns a prompt and an answer into this model's tokens."""
    if is_encoder(model):
        return encoder_renderer(model, settings)
    return open_renderer(model, settings, settings.trust_remote_code, tools)


def reward_tokens(renderer: Renderer, row: Row, answer: list[Message]) -> list[int]:
    """Return the tokens of a row's prompt and an answer, up to the one at which the reward is read.

    transformers reads it at the last token that is not padding, and the terminator may have the padding's id.
    """
    if images_in(row.messages):
        raise TiltyardError(f"{row.where}: a reward model reads no images. Leave them out.")
    ids = renderer.conversation_ids(row, answer)
    while len(ids) > 1 and ids[-1] == renderer.tokenizer.pad_token_id:
        ids.pop()
    return ids


def both_answers(row: Row) -> tuple[list[Message], list[Message]]:
    """Return the chosen and the rejected answer of a preference pair, each as messages."""
    chosen = row.messages[row.start :] if row.text is None else [{"role": "assistant", "content": row.text}]
    return chosen, row.rejected or []


class RewardModel:
    """Scores answers with a saved reward model, whose weights are loaded when they are first needed."""

    def __init__(self, model: ModelRef, settings: AnswerSettings | None = None) -> None:
        self.source = model
        self.settings = settings or AnswerSettings()
        trust_remote_code = self.settings.trust_remote_code
        if not _adapter_brings_head(model) and len(head_labels(model, trust_remote_code)) != 1:
            raise TiltyardError(f"{model.name} has no head that gives one score. Train one with `tiltyard reward`.")
        self.renderer = reward_renderer(model, self.settings)
        self.limit = context_length(load_config(model, trust_remote_code))

    def __call__(self, cases: Sequence[tuple[Row, list[Message]]]) -> list[float | None]:
        """Return the reward of each row and answer, or None where the two together are too long."""
        return self.rewards([reward_tokens(self.renderer, row, answer) for row, answer in cases])

    def rewards(self, texts: list[list[int]]) -> list[float | None]:
        """Return the reward of each list of token ids, or None for one that is too long."""
        fitting = [index for index, ids in enumerate(texts) if len(ids) <= self.limit]
        rewards: list[float | None] = [None] * len(texts)
        if fitting:
            logits = in_batches(self.forward, [texts[index] for index in fitting])
            for index, reward in zip(fitting, require_finite(logits, self.source.name)[:, 0].tolist(), strict=True):
                rewards[index] = reward
        return rewards

    @cached_property
    def forward(self) -> Callable[[list[list[int]]], Tensor]:
        """The loaded model, as a function from lists of token ids to rewards shaped [text, 1]."""
        hardware = choose_hardware(self.settings.cpu, self.settings.precision)
        if is_encoder(self.source):
            encoder = Encoder(self.source, hardware, self.settings.trust_remote_code)
            return with_fast_path(encoder.reading_pairs(self.renderer.tokenizer)).requires_grad_(False)
        network = _load_decoder(self.source, hardware, self.settings.trust_remote_code)

        def forward(texts: list[list[int]]) -> Tensor:
            rewards = []
            with FastProducts():
                for text in texts:
                    ids = torch.tensor([text], device=hardware.device)
                    rewards.append(network(input_ids=ids, use_cache=False).logits.float())
                return torch.cat(rewards)

        return forward


class RewardContestant(LabelPicker):
    """A reward model whose answer is the score of what it is shown.

    That is a conversation which ends with an assistant's answer, two texts as a prompt and its answer, or one text.
    """

    kind = "reward model"
    target = Score()
    rates_answers = True

    def __init__(self, source: ModelRef, settings: AnswerSettings) -> None:
        self.source = source
        self.name = source.name
        self.model = RewardModel(source, settings)

    @property
    def identity(self) -> str:
        return self.source.fingerprint

    def load(self) -> None:
        _ = self.model.forward  # Reading a cached property loads it.

    def truncates(self, row: Row) -> bool:
        renderer = self.model.renderer
        return isinstance(renderer, EncoderRenderer) and renderer.truncates(
            conversation_texts(*_prompt_and_answer(row))
        )

    def release(self) -> None:
        self.model.__dict__.pop("forward", None)

    def row_logits(self, rows: Sequence[Row]) -> list[tuple[Tensor, int] | None]:
        texts = [reward_tokens(self.model.renderer, *_prompt_and_answer(row)) for row in rows]
        rewards = self.model.rewards(texts)
        return [
            None if reward is None else (torch.tensor([reward]), len(ids))
            for reward, ids in zip(rewards, texts, strict=True)
        ]


def shown_messages(row: Row) -> list[Message]:
    """Return what a reward model is shown of a row. An answer among it is one to rate, and never the reference."""
    return row.prompt if row.has_answer or row.text is not None else row.messages


def _prompt_and_answer(row: Row) -> tuple[Row, list[Message]]:
    """Return what a row shows in the form that `reward` trains on."""
    messages = shown_messages(row)
    if messages[-1]["role"] == "assistant" and len(messages) > 1:
        return replace(as_prompt(messages[:-1]), tools=row.tools, where=row.where), messages[-1:]
    text = "\n".join(message_text(message) for message in messages if message["role"] != "system")
    if pair := split_pair(text):
        prompt = replace(as_prompt([{"role": "user", "content": pair[0]}]), where=row.where)
        return prompt, [{"role": "assistant", "content": pair[1]}]
    return Row(row.where, messages, text=text), [{"role": "assistant", "content": text}]


def _adapter_brings_head(model: ModelRef) -> bool:
    return bool(model.base) and read_json(model.folder / "adapter_config.json").get("task_type") == "SEQ_CLS"


def _load_decoder(model: ModelRef, hardware: Hardware, trust_remote_code: bool) -> Any:
    """Return a language model with a one-label head, on the device and in evaluation mode."""
    # Rounding merged weights to 16 bits would erase most of a lightly trained adapter, so fp32 weights stay fp32.
    stored_dtype = load_config(model, trust_remote_code).dtype
    keeps_fp32 = not model.base and stored_dtype in (None, torch.float32)
    with explained(model, "a reward model"):
        network, loading = load_pretrained(
            AutoModelForSequenceClassification,
            model.weights.folder,
            num_labels=1,
            dtype=torch.float32 if keeps_fp32 else hardware.dtype,
            trust_remote_code=trust_remote_code,
        )
        missing = set(loading["missing_keys"])
        if model.base:
            missing.discard("score.weight")  # The adapter brings the head.
        if missing:
            raise TiltyardError(f"{model.weights.name} has no weights for {min(missing)}. Fetch or save it again.")
        if model.base:
            network = Adapter(model).attach(network)
        return network.to(hardware.device).eval()
