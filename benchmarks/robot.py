"""Time a robot policy's training step and action, beside the same model with its savings turned off.

    python benchmarks/robot.py STORE [POLICY ...] [--backbone microsoft/resnet-50]

STORE is a store from `tiltyard robot collect`. Each POLICY is timed too, at 1, 3 and 5 steps or, if it is a diffusion,
at its own number. Leave the machine idle meanwhile.
"""

import argparse
import time
from pathlib import Path
from statistics import median

import torch

from tiltyard.models.hardware import choose_hardware
from tiltyard.robot import Observation, Policy
from tiltyard.robot.policy.encoders import load_encoders, locate_encoders
from tiltyard.robot.policy.network import PoseNetwork
from tiltyard.robot.policy.preprocessing import Preprocessor
from tiltyard.robot.settings import ModelSettings, TrainSettings
from tiltyard.robot.training.sources import open_data
from tiltyard.robot.training.trainer import build_objective, fit_scales

ROWS, DRAWS = tuple(range(16)), 4


def seconds(work, repeats):
    """The median, after one call that fills whatever is kept."""
    work()
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return median(times)


def training(network, store, settings, hardware, label, repeats=5, **changes):
    settings = settings.model_copy(update=changes)
    objective = build_objective(network, store, None, settings, hardware)
    [optimizer] = objective.optimizers(objective.loop)

    def step():
        optimizer.zero_grad()
        objective.loss((0, ROWS))[0].backward()
        optimizer.step()

    taken = seconds(step, repeats)
    print(f"| training step: {label} | {taken * 1000:.0f} |", flush=True)
    return objective.training


def acting(policy, store, label, steps=None, repeats=15):
    row = {name: array[0].numpy() for name, array in store.read([0]).items() if name not in ("action", "valid")}
    seen = Observation(instruction=store.sentences[0][0], **row)
    taken = seconds(lambda: policy.act(seen, steps=steps), repeats)
    print(f"| action: {label} | {taken * 1000:.1f} ({1 / taken:.0f} a second) |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", type=Path)
    parser.add_argument("policies", nargs="*", type=Path)
    parser.add_argument("--backbone", default="microsoft/resnet-50")
    options = parser.parse_args()
    given = {"train_data_dir": options.store, "backbone": options.backbone, "lv2_batch_size": DRAWS, "augment": False}
    settings, hardware = TrainSettings(preset="small", **given), choose_hardware(cpu=True)
    store, _ = open_data(settings)
    encoders = load_encoders(*locate_encoders(settings))
    network = PoseNetwork(ModelSettings(**settings.part(ModelSettings)), store.layout, encoders)
    fit_scales(network, store, settings)
    print(f"| {len(ROWS)} rows, {DRAWS} draws, {torch.get_num_threads()} threads | ms |\n|---|--:|")

    shared = network, store, settings, hardware
    batches = training(*shared, "frozen features kept")
    training(*shared, "augmented, so the backbone runs in every step", augment=True, repeats=3)
    print(f"| loading a step, from memory | {seconds(lambda: batches.load(ROWS, 0), 15) * 1000:.1f} |")
    cold, store.free_cache_bytes = range(len(store) - len(ROWS), len(store)), 0
    print(f"| loading a step, from disk | {seconds(lambda: batches.load(cold, 0), 15) * 1000:.1f} |")

    policy = Policy(network, hardware)
    acting(policy, store, "encoded once")
    sample, estimate = network.sample, network.estimate

    def encoding_every_step(inputs, *rest):
        calls = []

        def anew(scene, memories, *others):
            calls.append(None)
            return estimate(*(network.encode(inputs) if len(calls) > 1 else (scene, memories)), *others)

        network.estimate = anew
        return sample(inputs, *rest)

    network.sample, policy._preprocess = encoding_every_step, Preprocessor(network, pre_tokenize=False)
    acting(policy, store, "encoded for every sampling step", repeats=5)

    for folder in options.policies:
        policy = Policy.load(folder, cpu=True)
        own = policy._network.settings
        for steps in [own.denoise_timesteps] if own.denoise_model in ("ddpm", "ddim") else [1, 3, 5]:
            acting(policy, store, f"{folder.name}, {steps} steps", steps)


if __name__ == "__main__":
    main()
