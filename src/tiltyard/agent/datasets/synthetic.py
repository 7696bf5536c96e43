"""Made-up openings that need no data set: a small file, displayed, in a repository that holds nothing else."""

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
_NAMES = {
    False: ("timeout", "max_retries", "batch_limit", "pool_size", "cache_ttl", "log_level", "port", "queue_depth"),
    True: ("grace_period", "spare_slots", "burst_quota", "idle_cutoff", "fan_out", "warm_rounds", "drain_rate"),
}
_LINES = {
    ".py": "def {name}():\n    return {value}",
    ".rs": "fn {name}() -> u32 {{ {value} }}",
    ".go": "func {name}() int {{ return {value} }}",
    **dict.fromkeys([".js", ".ts"], "const {name} = {value};"),
    **dict.fromkeys([".yaml", ".yml"], "{name}: {value}"),
}
_TASKS = (
    "Some defaults in {path} are out of date. Bring them in line with what the maintainer asks for.",
    "Users report that the values in {path} are hard to understand. Tidy the file.",
    "The next release needs a few small changes to {path}. Start by reading it.",
)


def synthetic_sample(
    path: str, variant: str, salt: str, profile: Profile, held_out: bool = False
) -> tuple[Sample, TargetFile]:
    name = f"scene/{path}:{variant}"
    draw, pattern = random.Random(f"{salt}:{name}:scene"), _LINES.get(PurePosixPath(path).suffix, "{name} = {value}")
    text = "\n".join(pattern.format(name=one, value=draw.randrange(1, 99)) for one in draw.sample(_NAMES[held_out], 3))
    target, contract = TargetFile(path, dict(enumerate(text.split("\n"), 1))), draw_contract(profile, salt, name)
    format, shown = draw.choice(FORMATS), FileView(path, 1, len(target.lines), True).show(target.lines)
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": f"{draw.choice(_TASKS).format(path=path)}\n\n{instructions(contract)}"},
        {"role": "assistant", "content": f"THOUGHT: I read the file first.\n\n{bash(f'cat -n {path}')}"},
        {"role": "user", "content": observation(format, shown, trailer=False)},
    ]
    return Sample(name, f"scene/{path}", messages, contract, format, salt), target
