"""Processes that start at once. Each is forked from a server that has done the imports, which take ten seconds."""

import gc
import importlib
import multiprocessing
import os
import socket
import sys
from pathlib import Path

import torch

from tiltyard.core import console

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "peft",
        "pytest",
        "tiltyard.cli.main",
        "tiltyard.cli.train",
        "tiltyard.methods.preference.dpo",
        "tiltyard.methods.rl.grpo",
        "tiltyard.methods.supervised.sft",
        "tiltyard.report.charts",
        "torch._dynamo.backends.debugging",  # bitsandbytes imports this and the next.
        "torch._inductor.compile_fx",
        "torch.distributed.fsdp",
        "torch.utils.tensorboard",
        "transformers.models.llama.modeling_llama",
    ]
)


def start(function, *arguments, log, variables=None):
    """Return a process that exits with `function(*arguments)`. It prints to `log`.out and `log`.err."""
    process = _CONTEXT.Process(target=_run, args=(function, arguments, log, variables or {}))
    process.start()
    return process


def _run(function, arguments, log, variables):
    gc.freeze()  # Or else each collection would go through all that was imported.
    torch.set_num_threads(1)
    os.environ.update(variables)
    for descriptor, suffix in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{log}.{suffix}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    importlib.reload(console)  # It reads the rank as it is imported.
    sys.exit(function(*arguments))


def on_two_ranks(function, *arguments, logs, nodes=1):
    """Run `function` with the variables that torchrun sets. Returns each rank's (exit code, output, errors)."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "CUDA_VISIBLE_DEVICES": ""}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": str(2 // nodes)}

    processes = {}
    try:
        for rank in (0, 1):
            log = logs / f"rank-{rank}"
            variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank // nodes)}
            processes[log] = start(function, *arguments, log=log, variables=variables)
        for process in processes.values():
            process.join(timeout=600)
        return [
            (process.exitcode, Path(f"{log}.out").read_text(), Path(f"{log}.err").read_text())
            for log, process in processes.items()
        ]
    finally:
        for process in processes.values():
            process.kill()
