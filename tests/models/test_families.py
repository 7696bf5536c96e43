"""With TILTYARD_WRITE_DOCS=1, this writes the table in docs/models.md instead of checking it."""

import os
import re
from pathlib import Path

import pytest
import tiny
import torch
from families import FAMILIES, save_family
from peft import PeftModel

import tiltyard
from tiltyard.core.storage import read_log, read_record
from tiltyard.data.rows.row import Row
from tiltyard.engine.sampling.distribution import Sampling
from tiltyard.engine.sampling.prefix_cache import History
from tiltyard.engine.sampling.request import Request
from tiltyard.engine.sampling.sampler import Sampler, complete
from tiltyard.exporting.gguf import require_convertible

DOC = Path(__file__).parents[2] / "docs/models.md"
ROWS = tiny.sums(4)
QUICK = {"holdout": 0, "max_steps": 1, "cpu": True, "lr": 0.01, "warmup": 0}


@pytest.fixture(autouse=True)
def no_pages(monkeypatch):
    """Drawing them would take longer than all the rest."""
    for module in ("training.job", "arena.duel"):
        monkeypatch.setattr(f"tiltyard.{module}.write_report", lambda _: None)


def branches_of(model):
    said = ([{"role": "user", "content": x["prompt"]}, {"role": "assistant", "content": x["answer"]}] for x in ROWS)
    return [model.renderer.branches(Row(messages=messages))[0] for messages in said]


def assert_samples_as_stock(model):
    """Prompts start inside any window and end past it, and a second turn goes on from the first one's cache."""
    sampler, history = Sampler(model), History()
    first = [Request([*range(20, 29), last], 0, Sampling(5, []), history=history) for last in (7, 8)]
    for requests in (first, [Request([*range(20, 29), 8, *range(40, 49)], 0, Sampling(3, []), history=history)]):
        for at, tokens in complete(sampler, requests):
            ids = [*requests[at].prompt, *(token.id for token in tokens)]
            likeliest = model.network(input_ids=torch.tensor([ids[:-1]])).logits[0].argmax(-1)
            assert likeliest[-len(tokens) :].tolist() == ids[-len(tokens) :]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_goes_through_every_command_with_the_stock_numbers(name, tmp_path):
    kind, base = save_family(name, tmp_path / "base"), tmp_path / "base"
    stock = kind.from_pretrained(base).eval()
    tiltyard.sft(base, ROWS, tmp_path / "sft", **QUICK)
    model = tiltyard.load(tmp_path / "sft", cpu=True)
    branches = branches_of(model)
    before = torch.cat([tiny.plain_logprobs(stock, one) for one in branches])
    assert tiny.column(tmp_path / "sft", "loss") == pytest.approx([-before.mean().item()], rel=1e-4)
    assert not any("vision" in key for key in tiny.weights(tmp_path / "sft"))

    forest = tiny.forest()
    ours, theirs = torch.cat(model(forest).logprobs), torch.cat([tiny.plain_logprobs(model.network, x) for x in forest])
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    torch.testing.assert_close(*(tiny.gradients(model, one.mean()) for one in (ours, theirs)), atol=1e-3, rtol=1e-3)
    assert_samples_as_stock(model)

    pairs = [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "no"} for row in ROWS]
    tiltyard.dpo(tmp_path / "sft", pairs, tmp_path / "dpo", **QUICK)
    assert tiny.column(tmp_path / "dpo", "loss") == pytest.approx([0.6931], abs=1e-3)
    tiltyard.grpo(tiny.grpo_config(tmp_path / "dpo", tmp_path / "grpo"), ["trainer.max_steps=1"])
    assert tiny.column(tmp_path / "grpo", "grad_norm")[0] > 0

    worn = PeftModel.from_pretrained(stock, tmp_path / "grpo").eval()
    expected = [-tiny.plain_logprobs(worn, one).sum().item() for one in branches]
    out = tiltyard.export(tmp_path / "grpo", tmp_path / "out", drift=False).out
    tiltyard.duel(out, tmp_path / "grpo", ROWS, tmp_path / "duel", cpu=True)
    for side in ("challenger", "king"):
        played = sorted(read_log(tmp_path / f"duel/{side}.jsonl"), key=lambda one: one["id"])
        assert [one["details"]["nats"] for one in played] == pytest.approx(expected, rel=1e-3)
    assert tiltyard.check(out, base).ok

    try:
        gguf = require_convertible(model.config) or "yes"
    except tiltyard.TiltyardError:
        gguf = "no"
    path = read_record(tmp_path / "sft/run.json")["path"]
    assert path == "plain" or model.route.tree_limit > 2048
    row = f"| {name} | `{model.config.model_type}` | {path} | {gguf} |"
    if os.environ.get("TILTYARD_WRITE_DOCS"):
        DOC.write_text(re.sub(rf"(?m)^\| {re.escape(name)} \|.*$", row, DOC.read_text()))
    assert row in DOC.read_text()
