"""The whole job on generated data: train, export, check, and duel on sentences that training never saw."""

import json
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tiltyard.arena.result import DuelResult
from tiltyard.arena.settings import DuelSettings
from tiltyard.arena.text import duel_from_settings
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
_SYSTEM_PROMPT = (
    'Turn the order into JSON with the keys "item", "count" (a number), "city" and "urgent" (true or false). '
    "Reply with the JSON alone."
)
_FIELD_TYPES = {"item": "string", "count": "integer", "city": "string", "urgent": "boolean"}
SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind} for key, kind in _FIELD_TYPES.items()},
    "required": list(_FIELD_TYPES),
    "additionalProperties": False,
}
_ORDER_COUNT = 300
_TRAINING_COUNT = 240
_KING_SHOTS = 8
_SHOWN_EXAMPLES = 3

_ITEMS = (
    "lamps chairs candles mugs towels pencils ladders kettles blankets helmets notebooks baskets "
    "mirrors pillows spoons buckets jackets brushes clocks drums"
)
_CITIES = "Oslo Lima Cairo Dublin Porto Nairobi Boston Madrid Osaka Perth Vienna Quebec Seoul Naples Austin Warsaw"
_NUMBER_WORDS = "two three four five six seven eight nine ten eleven twelve"
_ORDER_TEMPLATES = (
    "hi, could u send {count} {item} to {city}",
    "we need {count} more {item} at the {city} shop",
    "{city} office is out of {item}, ship {count} pls",
    "order: {item} x{digits}, deliver to {city}",
    "the team in {city} asked for {count} {item}",
    "get {count} {item} over to {city}",
)
# How an order ends, by whether it is urgent.
_ENDINGS = {
    True: (" asap!!", ", it's urgent", " - needed today"),
    False: ("", ", no rush", " whenever you can", ". thx"),
}


@dataclass
class DemoResult:
    """The demo's verdict, and a few answers to look at."""

    duel: DuelResult
    examples: list[dict[str, str]]
    """A few unseen prompts, each with the answer `before` and `after` training."""


def orders(count: int, seed: int = 0) -> list[dict[str, Any]]:
    """Return rows whose prompt is a messy order, and whose answer is its JSON record. No record comes twice."""
    rng = random.Random(seed)
    rows: dict[tuple[str, str, int], dict[str, Any]] = {}
    while len(rows) < count:
        item = rng.choice(_ITEMS.split())
        city = rng.choice(_CITIES.split())
        number = rng.randint(2, 12)
        urgent = rng.random() < 0.5
        written_number = rng.choice([str(number), _NUMBER_WORDS.split()[number - 2]])
        written_city = rng.choice([city, city.lower()])
        prompt = rng.choice(_ORDER_TEMPLATES).format(item=item, count=written_number, digits=number, city=written_city)
        prompt += rng.choice(_ENDINGS[urgent])
        answer = json.dumps({"item": item, "count": number, "city": city, "urgent": urgent})
        rows[item, city, number] = {"system": _SYSTEM_PROMPT, "prompt": prompt, "answer": answer}
    return list(rows.values())


def demo(out: str | Path = "runs/demo", model: str | Path = MODEL, overwrite: bool = False) -> DemoResult:
    """Teach `model` to turn messy orders into JSON records, and prove that it learnt."""
    folder = Path(out)
    rows = orders(_ORDER_COUNT)
    train_rows = rows[:_TRAINING_COUNT]
    test_rows = rows[_TRAINING_COUNT:]
    write_text(folder / "train.jsonl", json_lines(train_rows))
    write_text(folder / "test.jsonl", json_lines(test_rows))
    write_text(folder / "schema.json", json.dumps(SCHEMA, indent=1) + "\n")

    say(f"1. Train a LoRA adapter on {len(train_rows)} generated orders.")
    training = FinetuneSettings.parse(
        {
            "model": model,
            "data": folder / "train.jsonl",
            "out": folder / "adapter",
            "overwrite": overwrite,
            "holdout": 0,
        }
    )
    # There is no closing duel. The duel comes later, on the very files that would be shipped.
    fit(replace(sft_job(training), duel=lambda _: None))

    say("2. Merge it into the model, and check the result.")
    export(folder / "adapter", folder / "export", drift=False, overwrite=overwrite)
    check_result = check(folder / "export", model)
    if not check_result.ok:
        raise TiltyardError(f"The export failed its check: {check_result.problems}")

    say(
        f"3. Duel it on {len(test_rows)} unseen orders. "
        f"The king is the starting model, with {_KING_SHOTS} worked examples and the schema."
    )
    duel_settings = DuelSettings.parse(
        {
            "challenger": folder / "export",
            "king": model,
            "data": folder / "test.jsonl",
            "out": folder / "duel",
            "king_shots": _KING_SHOTS,
            "shots_data": folder / "train.jsonl",
            "schema": folder / "schema.json",
            "max_new_tokens": 64,
            "overwrite": overwrite,
        }
    )
    result = duel_from_settings(duel_settings, refresh=True)

    before = _answers_by_id(result.out / "king.jsonl")
    after = _answers_by_id(result.out / "challenger.jsonl")
    examples = [
        {"prompt": row["prompt"], "before": before[str(number)], "after": after[str(number)]}
        for number, row in enumerate(test_rows[:_SHOWN_EXAMPLES], start=1)
    ]
    return DemoResult(result, examples)


def _answers_by_id(log: Path) -> dict[str, str]:
    return {outcome["id"]: outcome["output"] for outcome in read_log(log)}
