"""A duel loads a base once, and its sides still cannot change each other."""

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import tiltyard
from tiltyard.core.storage import read_log
from tiltyard.engine import load as opening
from tiltyard.models import load


def adapter(base, out, **options):
    network = get_peft_model(
        AutoModelForCausalLM.from_pretrained(base), LoraConfig(target_modules="all-linear", **options)
    )
    for part in network.parameters():
        if part.requires_grad:
            part.data += 0.02 * torch.randn(part.shape, generator=torch.Generator().manual_seed(0))
    network.save_pretrained(out)
    return out


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given, **options: calls.append(1) or function(*given, **options))
    return calls


@pytest.mark.parametrize(
    ("options", "loads"),
    [({}, 1), ({"use_dora": True}, 2), ({"init_lora_weights": "olora"}, 2), ({"bias": "all"}, 2)],
    ids=str,
)
def test_an_adapter_and_its_base_score_as_they_do_apart(models, tmp_path, monkeypatch, options, loads):
    base = models("qwen2")
    sides = {"challenger": adapter(base, tmp_path / "adapter", **options), "king": base}

    def scores(out):
        tiltyard.duel(*sides.values(), tiny.sums(6), tmp_path / out)
        return [{row["id"]: row["score"] for row in read_log(tmp_path / out / f"{side}.jsonl")} for side in sides]

    calls = counted(monkeypatch, load, "_load_base")
    together = scores("together")
    assert len(calls) == loads and together[0] != together[1]
    monkeypatch.setattr(load, "shared", lambda _, fresh: fresh())
    assert scores("apart") == together


def test_stopping_early_opens_each_side_once(llama, tmp_path, monkeypatch):
    calls = counted(monkeypatch, opening, "probed")
    result = tiltyard.duel(adapter(llama, tmp_path / "a"), llama, tiny.sums(60), tmp_path / "duel", stop_early=True)
    assert len(read_log(tmp_path / "duel/king.jsonl")) > 16, result.summary
    assert len(calls) == 2
