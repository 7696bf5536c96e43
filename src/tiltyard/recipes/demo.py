"""The whole job on generated data: train, export, check, and duel on sentences that training never saw."""

import json
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tiltyard.arena.result import DuelResult
from tiltyard.arena.settings import DuelSettings
from tiltyard.arena.task import SIDES
from tiltyard.arena.text import duel_by
from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.storage import json_lines, read_log, write_text
from tiltyard.exporting.check import check
from tiltyard.exporting.export import export
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.methods.supervised.sft import sft_job
from tiltyard.training.job import fit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The starting model gets the same instruction, so it has a fair chance.
_SYSTEM = (
    'Turn the order into JSON with the keys "item", "count" (a number), "city" and "urgent" (true or false). '
    "Reply with the JSON alone."
)
_TYPES = {"item": "string", "count": "integer", "city": "string", "urgent": "boolean"}
SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind} for key, kind in _TYPES.items()},
    "required": list(_TYPES),
    "additionalProperties": False,
}
_SHOTS = 8
_ITEMS = (
    "lamps chairs candles mugs towels pencils ladders kettles blankets helmets notebooks baskets "
    "mirrors pillows spoons buckets jackets brushes clocks drums"
)
_CITIES = "Oslo Lima Cairo Dublin Porto Nairobi Boston Madrid Osaka Perth Vienna Quebec Seoul Naples Austin Warsaw"
_COUNTS = "two three four five six seven eight nine ten eleven twelve"
_ORDERS = (
    "hi, could u send {count} {item} to {city}",
    "we need {count} more {item} at the {city} shop",
    "{city} office is out of {item}, ship {count} pls",
    "order: {item} x{digits}, deliver to {city}",
    "the team in {city} asked for {count} {item}",
    "get {count} {item} over to {city}",
)
_HURRY = {True: (" asap!!", ", it's urgent", " - needed today"), False: ("", ", no rush", " whenever you can", ". thx")}


@dataclass
class DemoResult:
    duel: DuelResult
    examples: list[dict[str, str]]
    """A few unseen prompts, each with the answer `before` and `after` training."""


def orders(count: int, seed: int = 0) -> list[dict[str, Any]]:
    """Messy orders with their records. No record comes twice."""
    draw = random.Random(seed)
    rows: dict[tuple[str, str, int], dict[str, Any]] = {}
    while len(rows) < count:
        item, city = draw.choice(_ITEMS.split()), draw.choice(_CITIES.split())
        number, urgent = draw.randint(2, 12), draw.random() < 0.5
        spelt = draw.choice([str(number), _COUNTS.split()[number - 2]])
        place = draw.choice([city, city.lower()])
        text = draw.choice(_ORDERS).format(item=item, count=spelt, digits=number, city=place)
        answer = json.dumps({"item": item, "count": number, "city": city, "urgent": urgent})
        rows[item, city, number] = {"system": _SYSTEM, "prompt": text + draw.choice(_HURRY[urgent]), "answer": answer}
    return list(rows.values())


def demo(out: str | Path = "runs/demo", model: str | Path = MODEL, overwrite: bool = False) -> DemoResult:
    """Teach `model` to turn messy orders into JSON records, and prove that it learnt."""
    folder, rows = Path(out), orders(300)
    write_text(folder / "train.jsonl", json_lines(rows[:240]))
    write_text(folder / "test.jsonl", json_lines(rows[240:]))
    write_text(folder / "schema.json", json.dumps(SCHEMA, indent=1) + "\n")

    say("1. Train a LoRA adapter on 240 generated orders.")
    given: dict[str, Any] = {
        "model": model,
        "data": folder / "train.jsonl",
        "out": folder / "adapter",
        "overwrite": overwrite,
    }
    # The duel comes later, on the very files that would be shipped.
    fit(replace(sft_job(FinetuneSettings.parse(given | {"holdout": 0})), duel=lambda _: None))
    say("2. Merge it into the model, and check the result.")
    export(folder / "adapter", folder / "export", drift=False, overwrite=overwrite)
    if not (checked := check(folder / "export", model)).ok:
        raise TiltyardError(f"The export failed its check: {checked.problems}")
    say(
        f"3. Duel it on 60 unseen orders. The king is the starting model, with {_SHOTS} worked examples and the schema."
    )
    given = {"challenger": folder / "export", "king": model, "data": folder / "test.jsonl", "out": folder / "duel"}
    given |= {"king_shots": _SHOTS, "shots_data": folder / "train.jsonl", "schema": folder / "schema.json"}
    result = duel_by(DuelSettings.parse(given | {"max_new_tokens": 64, "overwrite": overwrite}), refresh=True)

    after, before = ({row["id"]: row["output"] for row in read_log(result.out / f"{side}.jsonl")} for side in SIDES)
    shown = enumerate(rows[240:243], 1)
    examples = [{"prompt": row["prompt"], "before": before[str(at)], "after": after[str(at)]} for at, row in shown]
    return DemoResult(result, examples)
