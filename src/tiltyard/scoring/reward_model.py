"""A model that gives an answer one number. Any with a one-label classification head will do."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from tiltyard.contestants.encoder import encoder_renderer, in_batches
from tiltyard.contestants.label_scoring import finite
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.row import Message, Row, images_in
from tiltyard.engine.kernels.products import FastProducts
from tiltyard.engine.load import open_renderer
from tiltyard.models.adapters import Adapter
from tiltyard.models.encoder import Encoder, head_labels, is_encoder
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.load import context_length, explained, load_config
from tiltyard.models.locate import ModelRef, read_json
from tiltyard.models.stock import load_pretrained


def reward_renderer(model: ModelRef, settings: AnswerSettings, tools: bool = False) -> Renderer:
    if is_encoder(model):
        return encoder_renderer(model, settings)
    return open_renderer(model, settings, settings.trust_remote_code, tools)


def judged_tokens(renderer: Renderer, row: Row, answer: list[Message]) -> list[int]:
    """transformers reads the reward at the last token that is not padding, which may be the terminator's id too."""
    if images_in(row.messages):
        raise TiltyardError(f"{row.where}: a reward model reads no images. Leave them out.")
    ids = renderer.whole(row, answer)
    while ids[1:] and ids[-1] == renderer.tokenizer.pad_token_id:
        ids.pop()
    return ids


def both_answers(row: Row) -> tuple[list[Message], list[Message]]:
    chosen = row.messages[row.start :] if row.text is None else [{"role": "assistant", "content": row.text}]
    return chosen, row.rejected or []


class RewardModel:
    def __init__(self, model: ModelRef, settings: AnswerSettings | None = None) -> None:
        self.source, self.settings = model, settings or AnswerSettings()
        worn = model.base and read_json(model.folder / "adapter_config.json").get("task_type") == "SEQ_CLS"
        if not worn and len(head_labels(model, self.settings.trust_remote_code)) != 1:
            raise TiltyardError(f"{model.name} has no head that gives one score. Train one with `tiltyard reward`.")
        self.renderer = reward_renderer(model, self.settings)
        self.limit = context_length(load_config(model, self.settings.trust_remote_code))

    def __call__(self, cases: Sequence[tuple[Row, list[Message]]]) -> list[float | None]:
        """Each answer's reward, or None where it and its prompt are too long."""
        texts = [judged_tokens(self.renderer, row, answer) for row, answer in cases]
        fitting = [ids for ids in texts if len(ids) <= self.limit]
        rewards = iter(finite(in_batches(self._network, fitting), self.source.name).tolist() if fitting else ())
        return [next(rewards)[0] if len(ids) <= self.limit else None for ids in texts]

    @cached_property
    def _network(self) -> Any:
        model, own = self.source, self.settings
        hardware = choose_hardware(own.cpu, own.precision)
        if is_encoder(model):
            return Encoder(model, hardware, own.trust_remote_code).reading_pairs(self.renderer.tokenizer)
        # Rounding merged weights to 16 bits would erase most of a lightly trained adapter, so fp32 weights stay fp32.
        stored_dtype = load_config(model, own.trust_remote_code).dtype
        keeps_fp32 = not model.base and stored_dtype in (None, torch.float32)
        with explained(model, "a reward model"):
            network, loading = load_pretrained(
                AutoModelForSequenceClassification,
                model.weights.folder,
                num_labels=1,
                dtype=torch.float32 if keeps_fp32 else hardware.dtype,
                trust_remote_code=own.trust_remote_code,
            )
            # An adapter brings the head with it.
            for name in sorted(set(loading["missing_keys"]) - ({"score.weight"} if model.base else set())):
                raise TiltyardError(f"{model.weights.name} has no weights for {name}. Fetch or save it again.")
            network = (Adapter(model).attach(network) if model.base else network).to(hardware.device).eval()

        def rewards(texts: list[list[int]]) -> Tensor:
            ids = (torch.tensor([one], device=hardware.device) for one in texts)
            with FastProducts():
                return torch.cat([network(input_ids=one, use_cache=False).logits.float() for one in ids])

        return rewards
