"""Every command that writes is run among a user's files, and each foreign byte is compared afterwards."""

import re
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
import trajectories
from commands import COMMANDS, FIXTURE, LABELLED, SPACE
from loopback import serving
from released.write import lenient

import tiltyard
from tiltyard import TiltyardError, agent, robot
from tiltyard.core import safe_files
from tiltyard.core.filenames import WRITTEN_FILES
from tiltyard.robot.settings import Rig
from tiltyard.robot.simulators.simulator import Simulator
from tiltyard.robot.simulators.tasks import find_tasks

pytestmark = pytest.mark.usefixtures("no_charts")
ALIKE = (
    *(
        "tokenizer_utils.py",
        "tokenizer_notes.md",
        "tokenizers/mine.json",
        "classifier.model",
        "vocab.csv",
        "index.html",
    ),
    *("checkpoints/mine.pt", "checkpoints/step-1/state.json", "checkpoints/.partial/notes", "model-old.safetensors"),
    *("duel/notes.txt", "judge/notes.txt", "tensorboard/mine", "boards/mine.svg", "films/mine.gif", "king.old.jsonl"),
    "candidates/mine/notes.txt",
    *(".run.json.tmp", "sft-mine.jsonl", "data/notes.txt", "stages/mine/run.json", "made/data/notes.txt"),
)
TASK = {"tasks": "button-press-v3", "episodes": 1}
STAGES = [{"sft": {"data": "rows.jsonl", "max_steps": 1, "holdout": 0}}, {"export": {"drift": False}}]
SILENT = ("inspect", "chat", "chess eval")
WRITERS = {name: (call, options) for name, (call, _, options) in COMMANDS.items() if name not in SILENT} | {
    "predict": (tiltyard.predict, COMMANDS["predict"][2] | {"out": "new/answers.csv"}),
    "auto": (tiltyard.auto, {"data": LABELLED, "out": "new", "holdout": 2, "minutes": 1e-6}),
    "tune": (tiltyard.tune, COMMANDS["sft"][2] | {"minutes": 0.01, "max_steps": 1}),
    "report": (lambda: tiltyard.write_report("sft", out="new/report.html"), {}),
    "run": (lambda: tiltyard.run({"out": "new", "model": "model", "stages": STAGES}), {}),
    "agent import": (agent.import_traces, SPACE | {"data": "made", "dataset_root": "new"}),
    "agent dpo-pack": (agent.dpo_pack, SPACE | {"out_dir": "new"}),
    "agent export": (agent.export, SPACE | {"adapter": "agent-rl", "out_dir": "new", "drift": False}),
    "agent policy": (agent.policy, SPACE | {"challenger": "model", "out": "new", "max_new_tokens": 2}),
    "robot collect": (robot.collect, TASK | {"out": "new", "val_episodes": 0, "size": 32}),
}
# These have no --overwrite.
ALWAYS_AFRESH = ("report", "run", "export", "judge", "agent export", "agent policy", "agent chain", "agent judge")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "stored", symlinks=True))
    shutil.rmtree("corpora")  # It is a cache of an earlier release, which `pretrain` rightly sweeps.
    trajectories.write_trajectories(Path("made"), 4)


@pytest.fixture(params=WRITERS)
def command(request):
    """(the command as a function of `overwrite`, the folder that it writes)."""
    name, (call, options) = request.param, WRITERS[request.param]
    if name == "robot collect":
        try:
            Simulator(*find_tasks([TASK["tasks"]]).values(), Rig(size=32), "test", 0).__enter__().__exit__(
                None, None, None
            )
        except TiltyardError as error:
            pytest.skip(str(error))

    def run(overwrite=False):
        afresh = {"overwrite": True} if overwrite and name not in ALWAYS_AFRESH else {}
        given = options | ({"trainer": options["trainer"] | afresh} if name == "grpo" else afresh)
        call(**given | ({"base_url": server.url} if "judge" in name else {}))

    out = Path("agent-duel/judge" if name == "agent judge" else "new")
    shutil.rmtree(out, ignore_errors=True)
    with serving(lenient if name == "agent judge" else lambda _: {"explanation": "", "winner": "A"}) as server:
        yield run, out


def files(folder=Path()):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != WRITTEN_FILES}


def seed(paths):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"My own {path.name}.\n")


def changed(before):
    return [path for path, content in before.items() if not path.is_file() or path.read_bytes() != content]


def test_files_named_like_ours_survive_a_failed_a_resumed_and_an_overwritten_run(command, monkeypatch):
    run, out = command
    seed(out / name for name in ALIKE)
    before, add = files(), safe_files.add_claims
    for writes in (0, 1, 4, 9):
        left = count(writes, -1)

        def failing(*claims, left=left):
            if not next(left):
                raise KeyboardInterrupt
            add(*claims)

        with monkeypatch.context() as patched, suppress(KeyboardInterrupt):
            patched.setattr(safe_files, "add_claims", failing)
            run(overwrite=True)
        assert changed(before) == []
    for overwrite in (False, True):
        try:
            run(overwrite)
        except TiltyardError as error:
            assert not overwrite and "--overwrite" in str(error)
        assert changed(before) == []
    assert files(out).keys() - before.keys()


def test_a_foreign_file_with_one_of_our_names_is_named_and_kept_with_overwrite_too(command):
    run, out = command
    run()
    names = list(files(out))
    shutil.rmtree(out)
    seed(names)
    for _ in range(len(names) + 1):
        before = {path: content for path, content in files().items() if content.startswith(b"My own")}
        try:
            run(overwrite=True)
            blocking = None
        except TiltyardError as error:
            found = re.match(r"(\S+) (?:already holds (\S+), which Tiltyard has no record of|is damaged)", str(error))
            assert found, error
            blocking = Path(*filter(None, found.groups()))
        assert changed(before) == []
        if not blocking:
            break
        shutil.rmtree(blocking) if blocking.is_dir() else blocking.unlink()
    assert names and not blocking
