"""Training on a GPU is bound by passes over memory between the products, and a compiler fuses those."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tiltyard.core.console import say
from tiltyard.core.errors import first_line

Function = Callable[..., Any]
# A model needs about four forms of a function. A process may train several models.
_FORMS = 32


class Compiler:
    """One form serves every layer and every number of tokens. After a failure, functions run as they are written."""

    def __init__(self, backend: Any = "inductor") -> None:
        self.backend, self.failed, self._made = backend, False, dict[Function, Function]()

    def __call__(self, function: Function) -> Function:
        """Ask once for each pass. A checkpointed layer must be recomputed the way that it first ran."""
        if self.failed:
            return function
        if function not in self._made:
            self._made[function] = torch.compile(function, dynamic=True, fullgraph=True, backend=self.backend)
        return partial(self._run, function)

    def give_up(self, reason: str) -> None:
        if not self.failed:
            say(f"Training is not compiled, so it runs more slowly: {reason}.")
        self.failed = True

    def _run(self, function: Function, *given: Any) -> Any:
        from torch._dynamo import config, exc

        try:
            with config.patch(recompile_limit=_FORMS, specialize_float=True):
                return self._made[function](*given)
        except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:
            self.give_up(first_line(error))
            return function(*given)


def compiled_if_training(compiler: Compiler | None, function: Function) -> Function:
    """A pass without gradients is too seldom made to repay its own compiling."""
    return compiler(function) if compiler and torch.is_grad_enabled() else function
