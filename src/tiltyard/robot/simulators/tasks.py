"""From a task's name to the function that makes its Gymnasium environment. Built-in tasks and a user's are alike."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tiltyard.core.errors import TiltyardError, require, suggest
from tiltyard.core.hashing import digest
from tiltyard.core.plugins import imports_hash, load_plugin, source_hash
from tiltyard.robot.simulators.rendering import load_mujoco

_ALOHA = {"aloha-turn": "Turn", "aloha-handover": "Handover"}
_SENTENCES = {
    "pick-place-v3": ["pick up the puck and carry it to the marker", "grasp the puck and lift it to the goal"],
    "drawer-open-v3": ["open the drawer", "pull the drawer out by its handle"],
    "button-press-v3": ["press the button", "push the button in"],
    "reach-v3": ["move the gripper to the marker", "reach for the goal"],
    "aloha-turn": ["turn the wrist to the bar and lift it"],
    "aloha-handover": ["pass the bar from the right hand to the left"],
}


@dataclass(frozen=True)
class SimulatedTask:
    name: str
    """A user's is the part after the colon, so a store or a policy never names code to run."""
    make: Callable[..., Any]
    sentences: list[str]
    code: str = ""
    """A hash of a user's source."""
    rules: str = ""
    """What a duel must know of a built-in task beside its name, so that both sides play the same one."""


def sentences_of(name: str) -> list[str]:
    return _SENTENCES.get(name, [re.sub("[-_]", " ", name.removesuffix("-v3"))])


def find_tasks(names: Sequence[str], typed: bool = True) -> dict[str, SimulatedTask]:
    """Only names that the user `typed` may be imported."""
    found: dict[str, SimulatedTask] = {}
    for task in (_own(name) if typed and ":" in name else _built_in(name) for name in names):
        if task.name in found:
            raise TiltyardError(f"--tasks has two tasks named {task.name}. Rename one.")
        found[task.name] = task
    return found


def _own(path: str) -> SimulatedTask:
    make, name = load_plugin(path), path.rpartition(":")[2]
    said = getattr(make, "sentences", sentences_of(name))
    said = [said] if isinstance(said, str) else said
    if not callable(make) or not said or not all(isinstance(one, str) and one.strip() for one in said):
        raise TiltyardError(f"{path} must be a class or a function, and its `sentences`, if any, a list of text.")
    return SimulatedTask(name, make, list(said), digest(source_hash(make), imports_hash(make)))


def _built_in(name: str) -> SimulatedTask:
    if name.isidentifier():  # Every built-in name has a hyphen.
        raise TiltyardError(
            f"There is no task {name!r}. An environment of your own is named in --tasks each time, as file.py:{name}."
        )
    load_mujoco()
    if name in _ALOHA:
        aloha = require("tiltyard.robot.simulators.aloha", "aloha")
        return SimulatedTask(name, getattr(aloha, _ALOHA[name]), sentences_of(name))
    known = require("metaworld.policies", "sim").ENV_POLICY_MAP
    if name not in known:
        raise TiltyardError(f"There is no task {name!r}. {suggest(name, [*known, *_ALOHA])}")
    world = require("tiltyard.robot.simulators.meta_world", "sim")
    effort = world.effort_of(name)
    rules = "" if effort == 1 else f"{name} closes with {effort:.3f}"  # Duels were stored when all closed with 1.
    return SimulatedTask(name, partial(world.MetaWorld, name, effort=effort), sentences_of(name), rules=rules)
