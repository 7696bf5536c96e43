"""Synthetic samples, which need no data set: a task about one small file, which the agent has just displayed."""

import random
from pathlib import PurePosixPath

from tiltyard.agent.datasets.requests import TargetFile
from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.profile import Profile
from tiltyard.agent.turns.file_views import FileView
from tiltyard.agent.turns.protocol import FORMATS, bash, observation
from tiltyard.agent.turns.submit import draw_contract, instructions
from tiltyard.agent.turns.templates import SYSTEM

CONFIG_SUFFIXES = (".toml", ".cfg", ".ini", ".yaml", ".yml")
PACKED_PATHS = (
    *("config/app.toml", "Cargo.toml", "deploy/worker.toml", "setup.cfg", "tox.ini", "conf/logging.ini"),
    *("ci/pipeline.yaml", "charts/values.yml", "app/handlers.py", "lib/cache/store.py", "tools/release.py"),
    *("src/parser/lexer.rs", "cmd/server/routes.go", "web/src/session.js", "packages/api/client.ts", "manage.py"),
)
# These share no folder, file name or symbol with the packed ones.
HELD_OUT_PATHS = (
    *("harbour/berths.toml", "orchard/profiles/harvest.toml", "kiln/firing.cfg", "aviary/feeders.ini"),
    *("foundry/moulds.yaml", "tramway/depot/shifts.yml", "apiary/hives.py", "weir/gauges/levels.py"),
    *("quarry/blasting.rs", "cellar/racks/vintage.go", "loom/shuttle.js", "granary/silos/moisture.ts"),
)
_PACKED_SYMBOLS = (
    *("timeout", "max_retries", "batch_limit", "pool_size"),
    *("cache_ttl", "log_level", "port", "queue_depth"),
)
_HELD_OUT_SYMBOLS = (
    *("grace_period", "spare_slots", "burst_quota", "idle_cutoff"),
    *("fan_out", "warm_rounds", "drain_rate"),
)
_SYMBOLS_PER_FILE = 3
# How a file defines a symbol, by its suffix.
_DEFINITIONS = {
    ".py": "def {name}():\n    return {value}",
    ".rs": "fn {name}() -> u32 {{ {value} }}",
    ".go": "func {name}() int {{ return {value} }}",
    **dict.fromkeys([".js", ".ts"], "const {name} = {value};"),
    **dict.fromkeys([".yaml", ".yml"], "{name}: {value}"),
}
_DEFAULT_DEFINITION = "{name} = {value}"
_TASKS = (
    "Some defaults in {path} are out of date. Bring them in line with what the maintainer asks for.",
    "Users report that the values in {path} are hard to understand. Tidy the file.",
    "The next release needs a few small changes to {path}. Start by reading it.",
)


def synthetic_sample(
    path: str, variant: str, salt: str, profile: Profile, held_out: bool = False
) -> tuple[Sample, TargetFile]:
    """Return a sample about a made-up file at `path`, and that file. Each variant and salt gives another."""
    sample_id = f"scene/{path}:{variant}"
    rng = random.Random(f"{salt}:{sample_id}:scene")
    definition = _DEFINITIONS.get(PurePosixPath(path).suffix, _DEFAULT_DEFINITION)
    symbols = rng.sample(_HELD_OUT_SYMBOLS if held_out else _PACKED_SYMBOLS, _SYMBOLS_PER_FILE)
    content = "\n".join(definition.format(name=symbol, value=rng.randrange(1, 99)) for symbol in symbols)
    target = TargetFile(path, dict(enumerate(content.split("\n"), start=1)))

    contract = draw_contract(profile, salt, sample_id)
    format = rng.choice(FORMATS)
    task = rng.choice(_TASKS).format(path=path)
    listing = FileView(path, first=1, last=len(target.lines), numbered=True).render(target.lines)
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": f"{task}\n\n{instructions(contract)}"},
        {"role": "assistant", "content": f"THOUGHT: I read the file first.\n\n{bash(f'cat -n {path}')}"},
        {"role": "user", "content": observation(format, listing, trailer=False)},
    ]
    return Sample(sample_id, f"scene/{path}", messages, contract, format, salt), target
