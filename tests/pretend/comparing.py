"""How a job on a device is held to the same job on the CPU. The pretend device's tests and a real GPU's share it."""

import shutil

import pytest
import tiny
import torch
from pretend import jobs
from safetensors.torch import load_file

from tiltyard.training.learner import Learner

# How far a figure may be from the CPU's, as a share of it.
TOLERANCES = {"fp16": 0.01, "bf16": 0.05}


@pytest.fixture(scope="module", autouse=True)
def inputs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(jobs.write_inputs(tmp_path_factory.mktemp("device") / "inputs"))
        for module in ("training.job", "arena.duel"):  # Pages would be most of the time, and use no device.
            patch.setattr(f"tiltyard.{module}.write_report", lambda _: None)
        patch.setattr("gc.collect", lambda: 0)  # And this much of the rest.
        patch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)  # The CPU's runs are then all in fp32.
        # A random model's turns would all get the lowest reward, and so no gradient.
        patch.setattr("tiltyard.agent.training.turn_reward", lambda text, *_: sum(text.encode()) / 1000)
        yield


def near(expected, tolerance):
    return pytest.approx(expected, rel=tolerance, abs=tolerance / 10)


def last_checkpoint(run):
    """Every tensor of it: the weights, the optimisers' state and the objective's."""
    return load_file(run / f"checkpoints/step-{jobs.STEPS:08d}/state.safetensors")


def train_twice(train, out, monkeypatch):
    """Train to the end, then again from the folder as it was halfway. Returns the first run's folder."""
    halfway = out.with_name("halfway")
    unbroken = out.with_name("unbroken")
    step = Learner.step
    steps = []

    def copy_and_step(learner):
        learner.settings._fill_in(save_steps=jobs.HALFWAY)  # Not every command has that flag.
        if learner.done == jobs.HALFWAY and not halfway.exists():
            shutil.copytree(out, halfway)
        steps.append(learner.done)
        return step(learner)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", copy_and_step)
        train(out)
        out.rename(unbroken)
        halfway.rename(out)
        train(out)
    assert steps == [*range(jobs.STEPS), *range(jobs.HALFWAY, jobs.STEPS)]
    return unbroken


def ask_twice(client):
    """Return a server's two answers to one question. The second may come from what it cached of the first."""
    request = {"model": "any", "messages": [{"role": "user", "content": "What is the sum 1"}], "temperature": 0}
    return [client.chat.completions.create(**request, max_tokens=3).choices[0].message.content for _ in range(2)]


def assert_follows(run, cpu_run, name, precision):
    """Assert that the job of this name had gradients, and the losses and gradient norms that it had on the CPU."""
    assert min(tiny.column(run, "grad_norm")) > 0
    for figure, slack in (("loss", 1), ("grad_norm", 3)):
        expected = tiny.column(cpu_run, figure)[: jobs.COMPARABLE_STEPS.get(name)]
        found = tiny.column(run, figure)[: len(expected)]
        assert found == near(expected, slack * TOLERANCES[precision]), (precision, figure, found, expected)
