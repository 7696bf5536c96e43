"""What each C kernel saves, as a share of the work that it is part of.

    python benchmarks/savings.py GSM8K.jsonl [train] [sample]

A kernel's gain is smaller than the noise between two runs. So in one run, each call goes to both C and torch, in turns.
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import workloads

from tiltyard.engine import attention
from tiltyard.engine.kernels import int8, layers, products
from tiltyard.engine.sampling import kv_cache
from tiltyard.engine.sampling.c_step import CStep
from tiltyard.engine.sampling.sampler import Sampler
from tiltyard.training.learner import Learner

KERNELS = {
    layers: ["rms_norm", "rms_norm_backward", "glu", "glu_backward"],
    products: ["_product_in_c", "thin"],
    int8: ["quantise"],
    attention: ["merged_attention", "merged_attention_backward"],
    kv_cache: ["_decode_in_c"],
}
in_c, in_torch, totals, busy = Counter(), Counter(), Counter(), []


def doubled(kernel):
    ways = [(kernel.__wrapped__, in_torch), (kernel, in_c)]

    def both(*given):
        if busy:  # One kernel's stand-in may call another.
            return kernel(*given)
        busy.append(kernel)
        ways.reverse()  # The second finds its inputs in the processor's cache.
        for way, seconds in ways:
            began = time.perf_counter()
            result = way(*given)
            seconds[kernel.__name__] += time.perf_counter() - began
        busy.clear()
        return result

    return both


def counted(step):
    """Only what happens inside a step counts, and not the probes that come before."""

    def timed(self):
        in_c.clear(), in_torch.clear()
        began, result = time.perf_counter(), step(self)
        totals["whole"] += time.perf_counter() - began - in_torch.total()
        totals.update({name: in_torch[name] - in_c[name] for name in in_c})
        return result

    return timed


def train(source, side):
    with tempfile.TemporaryDirectory() as out:
        workloads.ours("sft", workloads.MODEL, workloads.make_rows("sft", source)[:8], side, Path(out))


def sample(source, side):
    CStep.suits = staticmethod(lambda _: False)  # That would call the kernels from C, where they cannot be timed.
    workloads.sampling(workloads.make_rows("sample", source), side)


WORKS = {"train": train, "sample": sample}


def main(source, *works):
    workloads.NEW_TOKENS = 32
    kernels = [getattr(module, name) for module, names in KERNELS.items() for name in names]
    for module in [module for name, module in sys.modules.items() if name.startswith("tiltyard.engine")]:
        vars(module).update(
            {name: doubled(part) for name, part in vars(module).items() if any(part is k for k in kernels)}
        )
    Learner.step, Sampler.step = counted(Learner.step), counted(Sampler.step)
    for work in works or WORKS:
        for side in ("tiltyard-fp32", "tiltyard")[: 1 + (work == "train")]:
            totals.clear()
            WORKS[work](source, side)
            whole = totals.pop("whole")
            print(
                f"{work}, {side}:",
                ", ".join(f"{name} {saved / whole:.1%}" for name, saved in totals.items()),
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
