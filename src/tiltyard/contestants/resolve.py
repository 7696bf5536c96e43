"""Turn the name that a user gives into a contestant. The form of the name says which kind it is.

http://localhost:8080/v1#my-model    an endpoint
column:answer                        answers that are logged in a column
file.py:name                         a function
names                                a list of the spans in worked examples
anything else                        a model, as a folder or a Hub id
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from tiltyard.contestants.contestant import Column, Contestant, Function
from tiltyard.contestants.endpoints.endpoint import Endpoint
from tiltyard.contestants.name_list import NAME_LIST, NameList
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import COLUMN_PREFIX
from tiltyard.models.locate import ModelRef, is_image_text_model, is_ngram_model, locate
from tiltyard.targets.choose import encoder_target, saved_target
from tiltyard.targets.spans import Spans
from tiltyard.targets.target import FREE_TEXT, Target


def kind_of(name: str | Path) -> Literal["endpoint", "column", "function", "list", "model"]:
    """Return the kind of contestant that a name stands for. An encoder counts as a model."""
    if isinstance(name, str) and name.lower().startswith(("http://", "https://")):
        return "endpoint"
    if isinstance(name, str) and name.lower().startswith(COLUMN_PREFIX):
        return "column"
    if re.fullmatch(r".+:[A-Za-z_]\w*", str(name)) and not Path(name).is_dir():
        return "function"
    return "list" if name == NAME_LIST and not Path(name).exists() else "model"


def open_contestant(
    name: str | Path | ModelRef,
    role: str,
    settings: AnswerSettings,
    tools: bool = False,
    target: Target | None = None,
    examples: Sequence[Row] = (),
    **endpoint_options: Any,
) -> Contestant:
    """Return the contestant that `name` stands for. No weights are loaded until they are needed.

    `role`, such as "king", names the variable that holds an endpoint's key. `tools` says that rows will offer tools,
    so a model's chat template must show them. With no `target`, a model keeps to the one that it was saved with.
    `examples` are for an encoder with no head, and `endpoint_options` are the rest of `Endpoint`'s arguments.
    """
    kind = "model" if isinstance(name, ModelRef) else kind_of(name)
    if kind == "endpoint":
        return Endpoint(str(name), role, settings, target, **endpoint_options)
    if kind == "column":
        if role not in ("challenger", "king", "teacher"):
            raise TiltyardError(
                f"{name} can only be a side of a duel, or a teacher. Name a model, an endpoint or a function."
            )
        return Column(str(name), holds_labels=bool(target and target.classifies))
    if kind == "function":
        return Function(str(name), settings.system)
    if kind == "list":
        return NameList(examples, target)

    # These import torch, which the other kinds do not need.
    from tiltyard.contestants.encoder import EncoderModel
    from tiltyard.contestants.label_scoring import LabelScoringModel
    from tiltyard.contestants.language_model import LocalModel
    from tiltyard.contestants.ngram_model import NgramModel
    from tiltyard.contestants.reward_model import RewardContestant, is_reward_model
    from tiltyard.contestants.runtime import runs_in_int8, with_faster_graph
    from tiltyard.contestants.tagger import TaggerModel
    from tiltyard.models.encoder import is_encoder
    from tiltyard.models.tagger import saved_tags

    model = name if isinstance(name, ModelRef) else locate(name)
    gives_rewards = is_reward_model(model, settings.trust_remote_code)
    if model.graph and (gives_rewards or examples or not is_encoder(model)):
        raise TiltyardError(f"Tiltyard cannot run {model.name} as an ONNX graph. Name its folder instead.")
    if settings.int8 and (gives_rewards or is_encoder(model)):
        raise TiltyardError("--int8 is for language models. `tiltyard export --onnx` rounds an encoder to int8.")
    if gives_rewards and not (examples and is_encoder(model)):
        return RewardContestant(model, settings)
    if is_ngram_model(model):
        return NgramModel(model, settings, target, examples)
    if is_encoder(model) and role == "model":
        model = with_faster_graph(model, settings)
    if is_encoder(model) and (isinstance(target, Spans) or saved_tags(model, settings.trust_remote_code)):
        return TaggerModel(model, settings, target, examples)
    if is_encoder(model):
        return EncoderModel(model, settings, target, examples)
    if role not in ("king", "teacher"):
        settings = settings.changed(int8=runs_in_int8(model, settings))
    saved = saved_target(model.folder)
    target = saved if target is None else target.calibrated_like(saved)
    if target.choices:
        return LabelScoringModel(model, settings, tools, target)
    return LocalModel(model, settings, tools, target)


def trained_target(name: str | Path, trust_remote_code: bool = False) -> Target | None:
    """Return the target that a model was trained for, or None if that is free text or the name is no model."""
    if kind_of(name) != "model":
        return None
    from tiltyard.contestants.reward_model import RewardContestant, is_reward_model
    from tiltyard.models.encoder import is_encoder

    model = locate(name)
    if is_reward_model(model, trust_remote_code):
        return RewardContestant.target
    target = encoder_target(model, trust_remote_code) if is_encoder(model) else saved_target(model.folder)
    if target is None or target.is_free_text:
        return None
    return target.calibrated_like(FREE_TEXT)  # A calibration belongs to one model.


def any_accepts_images(*names: str | Path | None) -> bool:
    """Return whether any of these contestants is an image-text model."""
    with suppress(TiltyardError):  # A bad name is reported when its contestant is opened.
        return any(name and kind_of(name) == "model" and is_image_text_model(locate(name)) for name in names)
    return False
