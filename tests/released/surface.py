"""All that a user's program may lean on, as a set of one-line facts. Run as a script, it prints them."""

import dataclasses
import importlib
import inspect
import typing

from pydantic import BaseModel

from tiltyard.agent.profile import Profile
from tiltyard.cli.main import app
from tiltyard.engine.model import LanguageModel
from tiltyard.methods.rl import config as grpo_settings
from tiltyard.methods.rl import providers
from tiltyard.recipes import settings as recipes
from tiltyard.recipes.plan import STAGE_INPUTS
from tiltyard.scoring.metrics import METRICS
from tiltyard.scoring.resolve import LIKELIHOODS
from tiltyard.scoring.rewards import REWARDS

PACKAGES = ("tiltyard", "tiltyard.chess", "tiltyard.agent", "tiltyard.robot")
YAML = {
    "grpo": grpo_settings.GrpoConfig,
    "recipe": recipes.Recipe,
    "recipe.guard": recipes.Guard,
    "recipe.check": recipes.CheckSettings,
    "recipe.publish": recipes.PublishSettings,
    "profile": Profile,
}
WORDS = {
    "stage": STAGE_INPUTS,
    "metric": [*LIKELIHOODS, *METRICS],
    "reward": REWARDS,
    "provider": providers._PROVIDERS,
    "objective": [f"{name} {key}={value}" for name, own in grpo_settings.METHODS.items() for key, value in own.items()],
}


def facts():
    found = {f"{kind} {word}" for kind, words in WORDS.items() for word in words}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            found |= set(_python(f"{package.__name__}.{name}", getattr(package, name)))
    return found | set(_commands(app, "tiltyard")) | {fact for pair in YAML.items() for fact in _keys(*pair)}


def promises(lines):
    """Return what must stay true of these facts. Defaults may change, but an optional parameter stays optional."""
    kept = set()
    for line in lines:
        kind = line.partition(" ")[0]
        if kind == "parameter":
            parameter, _, default = line.partition(": ")
            kept.add(parameter)
            if default != "required":
                kept.add(f"{parameter} is optional")
        elif kind == "objective":
            kept.add(" ".join(line.split()[:2]))
        elif kind != "default":
            kept.add(line)
    return kept


def _inside(annotation):
    """The annotation, and all that it is made of."""
    yield annotation
    for part in typing.get_args(annotation):
        yield from _inside(part)


def _python(name, thing):
    yield f"name {name}"
    yield from _class(name, thing) if inspect.isclass(thing) else _function(name, thing)


def _function(name, function):
    for at, part in enumerate(inspect.signature(function).parameters.values()):
        place = f"at {at}" if part.kind is part.POSITIONAL_OR_KEYWORD else part.kind.description
        default = "required" if part.default is part.empty else "a function" if callable(part.default) else part.default
        yield f"parameter {name}({part.name}) {place}: {default}"
    yield from _results(f"{name}()", typing.get_type_hints(function).get("return"))


def _class(name, kind, public=True):
    """A result's fields are its --json keys too."""
    if dataclasses.is_dataclass(kind):
        yield from _function(name, kind) if public else ()
        for field, annotation in typing.get_type_hints(kind).items():
            yield f"field {name}.{field}"
            yield from _results(f"{name}.{field}", annotation)
        if not public:  # A result's own methods are for printing it.
            return
    for member, value in inspect.getmembers(kind, lambda value: inspect.isfunction(value) or inspect.ismethod(value)):
        if not member.startswith("_") and value.__module__.startswith("tiltyard"):
            yield f"method {name}.{member}"
            yield from _function(f"{name}.{member}", value)


def _results(name, annotation):
    """A loaded model is a torch module, and its other methods are internal."""
    for part in _inside(annotation):
        if inspect.isclass(part) and part.__module__.startswith("tiltyard") and part is not LanguageModel:
            yield from _class(name, part, public=False)


def _commands(parent, name):
    for word in (word for word in parent if not word.startswith("-")):
        command = parent[word]
        yield f"command {name} {word}"
        yield from _commands(command, f"{name} {word}")
        if not command.default_command:
            continue
        for argument in command.assemble_argument_collection(default_parameter=app.default_parameter):
            default = argument.field_info.default
            for flag in set(argument.names) - {"*"}:
                yield f"flag {name} {word} {flag}"
                yield from (f"choice {name} {word} {flag} {choice}" for choice in argument.get_choices() or ())
            if argument.name != "*" and default is not inspect.Parameter.empty:
                yield f"default {name} {word} {argument.name}: {default}"


def _keys(name, settings):
    for key, field in settings.model_fields.items():
        yield f"key {name}.{key}"
        parts = list(_inside(field.annotation))
        sections = [part for part in parts if inspect.isclass(part) and issubclass(part, BaseModel)]
        yield from (fact for section in sections for fact in _keys(f"{name}.{key}", section))
        yield from (f"choice {name}.{key} {part}" for part in parts if isinstance(part, str))
        if not field.is_required() and not sections:
            yield f"default {name}.{key}: {field.get_default(call_default_factory=True)}"


if __name__ == "__main__":
    print("\n".join(sorted(facts())))
