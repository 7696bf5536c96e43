"""Check a stock model's backward pass against finite differences, which need only its forward pass.

The stock model is the reference for every fast path's gradient, and it is what the slower paths train through. But a
kernel from another package, or a model's own code, may give the right outputs with a backward pass that is missing or
wrong, and autograd then raises no error.

For each role of linear layer, such as `q_proj`, one batch holds three copies of a short row. The outputs of those
linear layers are moved along a random direction in the first copy, left alone in the second, and moved the opposite way
in the third. Half the difference between the outer copies is the change that the move really makes. Backpropagating
that change through the middle copy gives its product with the change that the gradient predicts, which must be its own
squared length.

A deep model magnifies any move until it is far from linear. So the change is read after each decoder layer, and the
next layer starts again from the middle copy.
"""

import re
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tiltyard.core import ranks
from tiltyard.engine.model import LanguageModel

# The move, as a share of the size of the output that is moved. It must lie well above each type's rounding.
_STEPS = {torch.float32: 0.003, torch.float16: 0.03, torch.bfloat16: 0.1}
# How far the predicted change may be from the real one, beyond what is measured not to be linear.
_TOLERANCES = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.1}
# A fault stops a run, so it must show in this many trials, each with other directions and a smaller move.
_TRIALS = 3
_STEP_DECAY = 0.8
# A linear layer's name: its decoder layer, then its role. A second number would be an expert's.
_IN_A_LAYER = re.compile(r"(\D+\.\d+)\.(?!.*\.\d+\.)(.+)")
_LAYER_INPUT = "a layer's input"
_FIRST_POSITION = 100


def backward_fault(model: LanguageModel, ids: Tensor) -> str | None:
    """Return where the stock backward pass disagrees with the stock forward pass on the row `ids`, or None."""
    suspects: set[str] = set()
    for number in range(_TRIALS):
        trial = _Trial(model, step=_STEPS[model.hardware.dtype] * _STEP_DECAY**number, seed=number)
        wrong = set().union(*ranks.gather(trial.wrong_roles(ids)))  # Ranks must choose alike.
        suspects = wrong if number == 0 else suspects & wrong
        if not suspects:
            return None
    first = next(role for role in trial.roles if role in suspects)
    return f"its backward pass disagrees with its forward pass after {first}"


class _Trial:
    """One forward and one backward pass, with three rows for each role."""

    def __init__(self, model: LanguageModel, step: float, seed: int) -> None:
        self._model = model
        self._step = step
        self._generator = torch.Generator().manual_seed(seed)
        self._layers, self._linears = _layers_and_linears(model.transformer)
        self.roles = [*self._linears, _LAYER_INPUT]
        # How far each role's outputs are moved in each row, in steps. The gradient is taken with respect to this.
        moves = torch.block_diag(*[torch.tensor([1.0, 0.0, -1.0])] * len(self.roles))
        self._moves = moves.to(model.hardware.device).requires_grad_()
        self._rows = 3 * len(self.roles)
        self._states: list[Tensor] = []

    @torch.enable_grad()
    def wrong_roles(self, ids: Tensor) -> set[str]:
        """Return the roles whose gradient does not predict the change that moving them makes."""
        self._forward(ids)
        # Each is shaped [role, layer and token, width].
        plus, middle, minus = torch.cat(self._states, 1).float().unflatten(0, (-1, 3)).unbind(1)
        change = ((plus - minus) / 2).detach()
        squared_change = change.square().sum(-1)
        # The second difference holds what is not linear: rounding, curvature, and a token's move to another expert.
        nonlinear = ((plus - middle) + (minus - middle)).detach().square().sum(-1)
        least_rounding = (torch.finfo(self._model.hardware.dtype).eps / 4 * middle.detach()).square().sum(-1)
        nonlinear = torch.maximum(nonlinear, least_rounding)
        # States count alike however large their change is, and little where it is not linear.
        spread = (squared_change + 4 * nonlinear).clamp(min=1e-30)
        weights = squared_change / spread / spread
        # Each role's backward pass starts from numbers of at most 1, which fp16 can hold.
        weights = weights / (weights[..., None] * change).abs().amax((1, 2)).clamp(min=1e-30)[:, None]
        predicted = self._slopes((middle * weights[..., None] * change).sum())
        real = (weights * squared_change).sum(1)
        # A jump on one side adds a quarter as much to the squared change as to `nonlinear`, and rounding adds less.
        allowed = _TOLERANCES[self._model.hardware.dtype] * real + (weights * nonlinear).sum(1) / 3
        wrong = predicted.isfinite() & ((predicted - real).abs() > allowed)
        return {role for role, is_wrong in zip(self.roles, wrong.tolist(), strict=True) if is_wrong}

    def _slopes(self, total: Tensor) -> Tensor:
        """Return the derivative of `total` by the move of each role's middle row."""
        if not total.requires_grad:
            return total.new_zeros(len(self.roles))
        (slopes,) = torch.autograd.grad(total, self._moves, materialize_grads=True)
        return slopes[:, 1::3].diagonal()

    def _forward(self, ids: Tensor) -> None:
        """Run the stock model on the copies of `ids`, with hooks that make the moves and collect the states."""
        model = self._model
        inputs = {"input_ids": ids.repeat(self._rows, 1)}
        if getattr(model.config, "rope_parameters", None):
            # At the first positions most rotary angles are near zero, where a rotation's gradient hardly matters.
            first = min(_FIRST_POSITION, max(0, getattr(model.config, "max_position_embeddings", 0) - len(ids)))
            inputs["position_ids"] = torch.arange(first, first + len(ids), device=ids.device).repeat(self._rows, 1)
        with ExitStack() as hooks, model.hardware.autocast():
            for role, linears in self._linears.items():
                for linear in linears:
                    hooks.enter_context(linear.register_forward_hook(partial(self._after_linear, role, len(ids))))
            for layer in self._layers[:-1]:  # The last one is read at the head, so that the final norm is checked too.
                hooks.enter_context(layer.register_forward_hook(partial(self._after_layer, len(ids))))
            hooks.enter_context(model.transformer.get_output_embeddings().register_forward_pre_hook(self._before_head))
            model.transformer(**inputs, use_cache=False)

    def _after_linear(self, role: str, tokens: int, _: nn.Module, __: Any, output: Any) -> Any:
        """Move a linear layer's output, if it holds every row."""
        has_every_row = isinstance(output, Tensor) and output.shape[0] in (self._rows, self._rows * tokens)
        return self._moved(role, output) if has_every_row else output

    def _after_layer(self, tokens: int, _: nn.Module, __: Any, output: Any) -> Any:
        """Collect a decoder layer's states, and start the next layer from an unmoved copy."""
        states = output if isinstance(output, Tensor) else output[0]
        if states.shape != (self._rows, tokens, self._model.config.hidden_size):
            return output
        self._states.append(states)
        restarted = self._moved(_LAYER_INPUT, states[1].detach().expand_as(states))
        return restarted if isinstance(output, Tensor) else (restarted, *output[1:])

    def _before_head(self, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        """Collect the final hidden states."""
        states = args[0]
        if self._states and self._states[0].shape != states.shape:  # Some models project to a narrower head.
            states = nn.functional.pad(states, (0, self._states[0].shape[-1] - states.shape[-1]))
        self._states.append(states)
        return (args[0][:, :1].detach(),)  # No logits are needed, but FSDP needs the pass to finish.

    def _moved(self, role: str, output: Tensor) -> Tensor:
        """Return `output` with this role's rows moved along a random direction, in proportion to each token's size."""
        by_row = output.reshape(self._rows, -1, output.shape[-1])
        sizes = by_row[1].detach().float().square().mean(-1, keepdim=True).sqrt()
        direction = torch.randn(by_row.shape[1:], generator=self._generator).to(output.device)
        moves = self._moves[self.roles.index(role), :, None, None]
        return (by_row + moves * (self._step * sizes * direction)).to(output.dtype).reshape(output.shape)


def _layers_and_linears(transformer: Any) -> tuple[list[nn.Module], dict[str, list[nn.Module]]]:
    """Return the text decoder's layers, and their linear layers by role. An adapter counts as part of its layer."""
    modules = dict(transformer.named_modules())
    in_decoder = set(transformer.get_decoder().modules())
    for module in modules.values():
        if isinstance(module, BaseTunerLayer):
            in_decoder -= {inner for inner in module.modules() if inner is not module}
    layers: dict[str, nn.Module] = {}
    linears = defaultdict(list)
    for name, module in modules.items():
        base = module.get_base_layer() if isinstance(module, BaseTunerLayer) else module
        match = _IN_A_LAYER.fullmatch(name)
        if match and module in in_decoder and isinstance(base, nn.Linear | Conv1D):
            layer_name, role = match.groups()
            layers[layer_name] = modules[layer_name]
            linears[role].append(module)
    return list(layers.values()), linears
