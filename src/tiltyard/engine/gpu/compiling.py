"""Compiled training. On a GPU, training is bound by passes over memory between the products, which a compiler fuses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tiltyard.core.console import say
from tiltyard.core.errors import first_line

Function = Callable[..., Any]
# A model needs about four compiled versions of a function, and a process may train several models.
_RECOMPILE_LIMIT = 32


class Compiler:
    """Compiles functions with dynamic shapes, so that one version serves every layer and every number of tokens.

    After a failure, functions run as they are written.
    """

    def __init__(self, backend: Any = "inductor") -> None:
        self.backend = backend
        self.failed = False
        self._compiled: dict[Function, Function] = {}

    def __call__(self, function: Function) -> Function:
        """Return the function compiled, or as it is after a failure.

        Call this once for each pass, because a checkpointed layer must be recomputed the way that it first ran.
        """
        if self.failed:
            return function
        if function not in self._compiled:
            self._compiled[function] = torch.compile(function, dynamic=True, fullgraph=True, backend=self.backend)
        return partial(self._run, function)

    def give_up(self, reason: str) -> None:
        """Compile nothing more, and tell the user why, once."""
        if not self.failed:
            say(f"Training is not compiled, so it runs more slowly: {reason}.")
        self.failed = True

    def _run(self, function: Function, *args: Any) -> Any:
        """Call the compiled function or, if compiling fails, the function itself."""
        from torch._dynamo import config, exc

        try:
            with config.patch(recompile_limit=_RECOMPILE_LIMIT, specialize_float=True):
                return self._compiled[function](*args)
        except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:
            self.give_up(first_line(error))
            return function(*args)


def compiled_if_training(compiler: Compiler | None, function: Function) -> Function:
    """Return the function, compiled if gradients are on. Passes without them are too rare to repay their compiling."""
    return compiler(function) if compiler and torch.is_grad_enabled() else function
