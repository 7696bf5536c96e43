"""Every command that trains or samples, on the pretend device in fp16 and bf16, held to the CPU in fp32.

test_pretend_device.py runs this file in a process of its own. To run a part of it, name it to pytest directly.
"""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import tiny
import torch
from commands import COMMANDS
from pretend import device, jobs
from pretend.comparing import (
    TOLERANCES,
    ask_twice,
    assert_follows,
    inputs,  # noqa: F401
    last_checkpoint,
    near,
    train_twice,
)
from serving.conftest import served  # noqa: F401
from torch.optim.optimizer import register_optimizer_step_pre_hook

import tiltyard
from tiltyard import TiltyardError
from tiltyard.core.storage import read_record
from tiltyard.models import hardware
from tiltyard.training.learner import Learner

DEVICE = device.install()
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


@contextmanager
def on_device(precision):
    """Within this, the pretend device is the machine's GPU, and `precision` is its best."""
    real = hardware.choose_hardware

    def choose(cpu=False, asked="auto"):
        return real(cpu, asked) if cpu else hardware.Hardware(DEVICE, DTYPES.get(asked, DTYPES[precision]))

    def replace(old, new):
        for name, module in list(sys.modules.items()):
            if name.startswith(("tiltyard.", "tiny")) and vars(module).get("choose_hardware") is old:
                module.choose_hardware = new

    device.products.clear()
    device.has_float64 = precision == "fp16"
    replace(real, choose)
    try:
        yield
    finally:
        replace(choose, real)


def test_the_device_refuses_what_a_gpu_would():
    there = torch.ones(2, 2, device=DEVICE)
    assert (there @ there).tolist() == [[2, 2], [2, 2]]
    for attempt in (
        lambda: there + torch.ones(2, 2),
        lambda: torch.ones(2, 2).lerp_(there, 0.5),
        lambda: torch.ones(2)[there.long()],
        lambda: torch.randn(2, device=DEVICE, generator=torch.Generator()),
        there.numpy,
        there.double,
    ):
        with pytest.raises((RuntimeError, TypeError), match="pretend"):
            attempt()


@pytest.mark.parametrize("name", jobs.TRAINING)
def test_training_follows_the_cpu_and_resumes_exactly(name, tmp_path, monkeypatch):
    train = jobs.TRAINING[name]
    train(tmp_path / "cpu")
    updated = set()

    def note_devices(optimizer, *_):
        if not isinstance(optimizer, torch.optim.LBFGS):  # A head's linear solution is found on the CPU.
            updated.update(part.device for group in optimizer.param_groups for part in group["params"])

    for precision in TOLERANCES:
        resumed = tmp_path / precision / "run"
        with on_device(precision), register_optimizer_step_pre_hook(note_devices):
            unbroken = train_twice(train, resumed, monkeypatch)
        assert updated == {DEVICE} and device.products[DTYPES[precision]] > 0
        assert read_record(unbroken / "run.json")["precision"] == precision

        assert tiny.column(resumed, "loss") == tiny.column(unbroken, "loss")
        torch.testing.assert_close(last_checkpoint(resumed), last_checkpoint(unbroken), rtol=0, atol=0)
        assert_follows(unbroken, tmp_path / "cpu", name, precision)


@pytest.mark.parametrize("name", jobs.ANSWERING)
def test_answers_are_the_cpus(name, tmp_path):
    answer = jobs.ANSWERING[name]
    expected = answer(tmp_path / "cpu")
    assert expected
    for precision, tolerance in TOLERANCES.items():
        with on_device(precision):
            found = answer(tmp_path / precision)
        assert device.products[torch.float32 if name in jobs.ALWAYS_FP32 else DTYPES[precision]] > 0
        assert found == [near(x, tolerance) if isinstance(x, float) else x for x in expected], precision


@pytest.mark.parametrize("model", ["model", "hybrid", "encoder"])
def test_a_server_answers_as_on_the_cpu(model, served):  # noqa: F811
    expected = ask_twice(served(model))
    for precision in TOLERANCES:
        with on_device(precision):
            assert ask_twice(served(model)) == expected
        assert device.products[DTYPES[precision]] > 0


@pytest.mark.parametrize("precision", TOLERANCES)
def test_tune_trains_the_model_that_its_command_would(precision, tmp_path, monkeypatch):
    """Each training step takes one second of a clock that stands still otherwise."""
    steps = []
    step = Learner.step
    monkeypatch.setattr(Learner, "step", lambda learner: steps.append(learner.done) or step(learner))
    for module in ("record", "trials"):
        monkeypatch.setattr(f"tiltyard.search.{module}.time", SimpleNamespace(perf_counter=lambda: len(steps)))
    monkeypatch.setattr("tiltyard.search.tuning._FEWEST_VALIDATION_ROWS", 1)
    monkeypatch.setattr("tiltyard.search.trials.TrialRunner.guessing_loss", lambda _: float("inf"))
    options = {"max_steps": jobs.STEPS, "holdout": 0, "batch_size": 2, **jobs.ADAPTER}
    with on_device(precision):
        tuned = tiltyard.tune("model", "rows.jsonl", tmp_path / "tuned", minutes=0.07, **options)
        again = tiltyard.tune("model", "rows.jsonl", tmp_path / "tuned", minutes=0.07, **options)
    assert device.products[DTYPES[precision]] > 0 and tuned.trials and again == tuned
    plain = tiltyard.sft("model", "rows.jsonl", tmp_path / "plain", **options, **tuned.best)
    assert tiny.column(tuned.out, "loss") == pytest.approx(tiny.column(plain.out, "loss"), rel=TOLERANCES[precision])


def test_an_overflow_in_fp16_repeats_the_step_and_an_endless_one_stops_the_run(tmp_path):
    def train(out, factor):
        def loss(model, rows):
            losses = torch.stack([-sides[0].mean() for sides in tiltyard.logprobs(model, rows)])
            losses.register_hook(lambda gradient: gradient * factor)
            return losses

        return tiltyard.train("model", "rows.jsonl", tmp_path / out, loss=loss, **jobs.LOOP | jobs.ADAPTER).out

    expected = tiny.column(train("cpu", 100), "grad_norm")
    with on_device("fp16"):
        run = train("steep", 100)
        with pytest.raises(TiltyardError, match="The gradient is not finite at step 1"):
            train("broken", torch.inf)
    assert tiny.column(run, "grad_norm") == pytest.approx(expected, rel=0.03)
    assert read_record(next(run.glob("checkpoints/*/state.json")))["scaler"]["scale"] < 2**12


@pytest.mark.parametrize("precision", TOLERANCES)
def test_an_encoder_that_fails_under_autocast_trains_in_fp32(precision, tmp_path):
    options = jobs.LOOP | {"max_steps": 2}
    expected = tiltyard.sft("deberta-start", "tickets.jsonl", tmp_path / "cpu", **options)
    with on_device(precision):
        found = tiltyard.sft("deberta-start", "tickets.jsonl", tmp_path / "device", **options)
    record = read_record(found.out / "run.json")
    assert (record["device"], record["precision"]) == (device.NAME, "fp32")
    assert found.loss == pytest.approx(expected.loss, rel=1e-4)


def test_masked_attention_has_as_many_key_heads_as_query_heads(monkeypatch):
    """With a mask and fewer, a GPU would build every score. A window and a long kept prefix each need a mask."""
    attend = torch.nn.functional.scaled_dot_product_attention
    heads = []

    def noting(q, k, v, *others, **options):
        heads.append((q.shape[1], k.shape[1]))
        return attend(q, k, v, *others, **options)

    def talk():
        chat = tiltyard.chat("sliding", max_new_tokens=2, temperature=0)
        return [chat.ask(message)[0].text for message in ("What is the sum of one and two? " * 5, "Say")]

    expected = talk()
    monkeypatch.setattr("tiltyard.engine.attention.scaled_dot_product_attention", noting)
    with on_device("fp32"):
        assert talk() == expected
    assert set(heads) == {(4, 4)}


def test_every_command_with_a_device_is_run_here():
    on_a_device = {name for name, (_, settings, _) in COMMANDS.items() if "cpu" in settings.model_fields}
    assert on_a_device - {*jobs.TRAINING, *jobs.ANSWERING} == set()
