"""Whatever value a setting is given, an entry point returns a result or raises one clear error."""

import shutil
from typing import Literal, get_args, get_origin

import pytest
from commands import COMMANDS, FIXTURE, LABELLED
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from loopback import serving

import tiltyard
from tiltyard import TiltyardError
from tiltyard.core.settings import Settings
from tiltyard.search.settings import AutoSettings

# No text here could name a model on the Hub, or a server.
VALUES = (None, True, False, 0, -1, 1, 2, 1e-9, 0.999, 2**70, float("nan"), "", "a b", "\ud800", [], {"a": 1})
OUTWARD = ("base_url", "push_to_hub", "report_to", "gpus")
EVERY_COMMAND = COMMANDS | {
    "auto": (tiltyard.auto, AutoSettings, {"data": LABELLED, "out": "new", "holdout": 2, "minutes": 1e-6}),
}


def choices(model, at=()):
    """Each (path of keys, value) to try."""
    for name, field in model.model_fields.items():
        kind = field.annotation
        if isinstance(kind, type) and issubclass(kind, Settings):
            yield from choices(kind, (*at, name))
        elif name not in OUTWARD:
            named = [one for part in (kind, *get_args(kind)) if get_origin(part) is Literal for one in get_args(part)]
            yield from (((*at, name), value) for value in (*VALUES, *named))


def changed(options, keys, value):
    return options | {keys[0]: changed(options.get(keys[0], {}), keys[1:], value) if keys[1:] else value}


def accepted(model, options):
    try:
        return bool(model.parse(options))
    except TiltyardError as error:
        assert "\n" not in str(error)
        return False


@pytest.mark.parametrize("name", EVERY_COMMAND)
def test_a_generated_setting_gives_a_result_or_one_line_of_error(name, tmp_path_factory, monkeypatch):
    call, model, options = EVERY_COMMAND[name]
    monkeypatch.setattr("tiltyard.report.charts.curves", lambda *_, **__: "")
    for default in ("SMALL_ENCODER", "LANGUAGE_MODEL", "LANGUAGE_MODEL_ON_A_GPU"):
        monkeypatch.setattr(f"tiltyard.search.lineup.{default}", "./no-such-model")
    usable = [one for one in choices(model) if accepted(model, changed(options, *one))]

    @settings(max_examples=8, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(usable))
    def attempt(choice):
        monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path_factory.mktemp("any") / "stored", symlinks=True))
        try:
            call(**changed(options, *choice) | ({"base_url": server.url} if "base_url" in model.model_fields else {}))
        except TiltyardError as error:
            assert "\n" not in str(error)

    with serving(lambda _: {"explanation": "", "winner": "A"}) as server:
        attempt()
