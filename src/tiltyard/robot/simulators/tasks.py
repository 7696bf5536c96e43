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

_ALOHA_CLASSES = {"aloha-turn": "TurnToBar", "aloha-handover": "Handover"}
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
    """A task that a simulator can run: how to make its environment, and the sentences that ask for it."""

    name: str
    """For a user's task, the part after the colon, so that a store or a policy never names code to run."""
    make: Callable[..., Any]
    sentences: list[str]
    code: str = ""
    """A hash of a user's source."""
    variant: str = ""
    """How a built-in task differs from its first release. It is part of the hash of a duel's stored outcomes."""
    make_for_joints: Callable[..., Any] | None = None
    """Makes the environment with joint angles in place of poses, where the task has one."""


def sentences_of(name: str) -> list[str]:
    """Return a task's default sentences: those listed here, or else its name as words."""
    return _SENTENCES.get(name, [re.sub("[-_]", " ", name.removesuffix("-v3"))])


def find_tasks(names: Sequence[str], *, allow_import: bool = True) -> dict[str, SimulatedTask]:
    """Return the named tasks. Set `allow_import` only for names that the user typed, since file.py:name runs code."""
    tasks: dict[str, SimulatedTask] = {}
    for name in names:
        task = _user_task(name) if allow_import and ":" in name else _built_in_task(name)
        if task.name in tasks:
            raise TiltyardError(f"--tasks has two tasks named {task.name}. Rename one.")
        tasks[task.name] = task
    return tasks


def _user_task(path: str) -> SimulatedTask:
    make = load_plugin(path)
    name = path.rpartition(":")[2]
    sentences = getattr(make, "sentences", sentences_of(name))
    if isinstance(sentences, str):
        sentences = [sentences]
    if not callable(make) or not sentences or not all(isinstance(text, str) and text.strip() for text in sentences):
        raise TiltyardError(f"{path} must be a class or a function, and its `sentences`, if any, a list of text.")
    return SimulatedTask(name, make, list(sentences), code=digest(source_hash(make), imports_hash(make)))


def _built_in_task(name: str) -> SimulatedTask:
    if name.isidentifier():  # Every built-in name has a hyphen.
        raise TiltyardError(
            f"There is no task {name!r}. An environment of your own is named in --tasks each time, as file.py:{name}."
        )
    load_mujoco()
    if name in _ALOHA_CLASSES:
        aloha = require("tiltyard.robot.simulators.aloha", "aloha")
        aloha_joints = require("tiltyard.robot.simulators.aloha_joints", "aloha")
        by_poses = getattr(aloha, _ALOHA_CLASSES[name])
        by_joints = getattr(aloha_joints, f"{_ALOHA_CLASSES[name]}ByJoints")
        return SimulatedTask(name, by_poses, sentences_of(name), make_for_joints=by_joints)
    known = require("metaworld.policies", "sim").ENV_POLICY_MAP
    if name not in known:
        raise TiltyardError(f"There is no task {name!r}. {suggest(name, [*known, *_ALOHA_CLASSES])}")
    meta_world = require("tiltyard.robot.simulators.meta_world", "sim")
    effort = meta_world.grip_effort(name)
    variant = "" if effort == 1 else f"{name} closes with {effort:.3f}"  # Duels were stored when all closed with 1.
    return SimulatedTask(name, partial(meta_world.MetaWorld, name, effort=effort), sentences_of(name), variant=variant)
