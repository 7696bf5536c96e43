"""What a schema adds to the time of a sampled token: SmolLM2-135M writes the demo's records, with and without it."""

import time
from dataclasses import replace
from statistics import median

from tiltyard.contestants.resolve import open_contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.settings import ReadSettings
from tiltyard.engine.sampling.sampler import Sampler
from tiltyard.recipes.demo import MODEL, SCHEMA, orders
from tiltyard.targets.structured import Json

# No record is shorter, so every step has the same rows on both sides.
STEPS = 16
side = open_contestant(MODEL, "model", AnswerSettings(), target=Json(SCHEMA))


def seconds(rows, guided):
    sampler = Sampler(side.model)
    for row in rows:
        request = replace(side.request(row), allowed=side.masker.allowed(row, side.target) if guided else None)
        sampler.add(replace(request, sampling=replace(request.sampling, stop_ids=())))
    waiting = len(rows)
    while waiting > 0:  # The prompts are read first, and are not timed.
        waiting -= len(sampler.step())
    began = time.perf_counter()
    for _ in range(STEPS):
        sampler.step()
    return time.perf_counter() - began


for size in (1, 16, 64):
    rows = read_rows(orders(size), ReadSettings(), ReadReport())
    free, bound = map(median, zip(*([seconds(rows, False), seconds(rows, True)] for _ in range(3)), strict=True))
    print(f"{size} rows: {1000 * free / STEPS / size:.2f} ms a token, and {bound / free - 1:+.1%} with the schema")
