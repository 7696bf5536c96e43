"""A causal language model, as a function from branches to the log-probabilities of their trained tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor, nn

from tiltyard.core import ranks
from tiltyard.data.rendering.examples import Example
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.engine.attention import Attend
from tiltyard.engine.decoder import Int8Projector, Projector, lean_hidden, project_unmerged
from tiltyard.engine.fast_linear import using_projector
from tiltyard.engine.gpu.compiling import Compiler
from tiltyard.engine.gpu.sharding import Lockstep
from tiltyard.engine.kernels.products import cast
from tiltyard.engine.logprobs import chunked_logprobs, linear_logprobs
from tiltyard.engine.memory import MemoryPlan
from tiltyard.engine.sampling.cuda_graphs import GraphRecorder
from tiltyard.engine.tree import build_tree, input_ids, micro_batches, tree_size
from tiltyard.engine.vision import Vision
from tiltyard.engine.windows import Windows, windowed_attention
from tiltyard.models.hardware import Hardware

_WORTH_STRETCHING = 0.9


class _AtHead(Exception):
    """Stops a forward pass."""


@dataclass
class Scores:
    """For each branch, one value per trained token."""

    logprobs: Sequence[Tensor]
    entropy: Sequence[Tensor] | None


@dataclass(frozen=True)
class Route:
    """How a model is computed, as `probe.py` found it safe to. The default is right for every model."""

    path: Literal["lean", "tree", "plain"] = "plain"
    """lean: our own decoder on a tree. tree: the stock model with tree attention. plain: that model, row by row."""
    linear_head: bool = False
    tree_limit: int = 0
    """Rows longer than this take the plain path."""
    windows: Windows = field(default_factory=dict)
    int8: Int8Projector | None = None
    lockstep: Lockstep | None = None
    """Set when the model is split among ranks."""
    fast_linears: bool = False
    """Whether the stock model's linear layers use the lean decoder's products."""
    allows_padding: bool = False
    """Whether the plain path may sample prompts of unequal lengths together."""
    compiler: Compiler | None = None
    recorder: GraphRecorder | None = None


class LanguageModel(nn.Module):
    """`network` is the transformers or PEFT model. Checkpoints name their tensors after that attribute."""

    def __init__(self, network: Any, hardware: Hardware, route: Route, renderer: Any = None) -> None:
        super().__init__()
        self.network, self.hardware, self._route = network, hardware, route
        self.renderer: Renderer = renderer
        self.memory, self.sight = MemoryPlan(self.transformer, hardware), Vision(self)
        self.tokens_given = self.tokens_computed = 0

    @property
    def route(self) -> Route:
        return self._route

    @property
    def transformer(self) -> Any:
        return self.network.get_base_model() if isinstance(self.network, PeftModel) else self.network

    @property
    def config(self) -> Any:
        return self.transformer.config.get_text_config()

    def rerouted(self, **changes: Any) -> "LanguageModel":
        return LanguageModel(self.network, self.hardware, replace(self.route, **changes), self.renderer)

    def forward(self, branches: Sequence[Branch], temperature: float = 1.0, entropy_gradient: bool = False) -> Scores:
        counts = [branch.count for branch in branches]
        if not sum(counts):
            empty = torch.zeros(0, device=self.hardware.device).split(counts)
            return Scores(empty, empty)
        targets = self.tensor(np.concatenate([branch.ids[branch.trained] for branch in branches]))
        with self.hardware.autocast():
            hidden, at = self._read(branches)
            if self.route.linear_head and not entropy_gradient:
                weight = self.transformer.get_output_embeddings().weight
                logprobs, entropy = linear_logprobs(
                    hidden.float() / temperature, weight, at, targets, self.route.compiler
                )
            else:
                logprobs, entropy = chunked_logprobs(
                    lambda rows: self.logits(rows).float() / temperature, self.config.vocab_size, hidden, at, targets
                )
        return Scores(logprobs.split(counts), None if entropy is None else entropy.split(counts))

    def states(self, branches: Sequence[Branch]) -> Tensor:
        """What the head reads to predict each trained token, shaped [token, width]."""
        with self.hardware.autocast():
            hidden, at = self._read(branches)
        return hidden[at]

    def cut(self, units: Sequence[Sequence[Branch]]) -> list[list[int]]:
        """Micro-batches of work that every rank has, with as many for each rank as the units allow."""
        tight = micro_batches(units, self.memory.tokens, ranks.size())
        # The plain path shares nothing, so it would hold every row of a larger tree whole.
        if not self.memory.stretch or len(tight) < 2 or not self._as_tree([part for unit in units for part in unit]):
            return tight
        loose = micro_batches(units, 2 * self.memory.tokens, ranks.size())

        def tokens(batches: list[list[int]]) -> int:
            return sum(tree_size([part for at in batch for part in units[at]]) for batch in batches)

        return loose if tokens(loose) < _WORTH_STRETCHING * tokens(tight) else tight

    def score(self, units: Sequence[Sequence[Branch]], temperature: float = 1.0) -> Iterator[tuple[int, list[Tensor]]]:
        """(index, log-probabilities of each branch) for any number of units, without gradients, in any order."""
        for batch in micro_batches(units, self.memory.tokens):
            with torch.no_grad():
                logprobs = iter(self([branch for index in batch for branch in units[index]], temperature).logprobs)
            for index in batch:
                yield index, [next(logprobs) for _ in units[index]]

    def score_together(
        self, units: Sequence[Sequence[Branch]], temperature: float = 1.0, entropy: bool = False
    ) -> list[list[Tensor]]:
        """The same (or the entropies) in order. Every rank calls this with the same units, and does a share."""

        def work(batches: Sequence[list[int]]) -> list[list[Tensor]]:
            with torch.no_grad(), self.in_step():
                scores = [self([part for at in batch for part in units[at]], temperature, entropy) for batch in batches]
            return [[part.to("cpu", copy=True) for part in (entropy and one.entropy) or one.logprobs] for one in scores]

        batches, found = self.cut(units), dict[int, list[Tensor]]()
        for batch, scored in zip(batches, ranks.spread(work, batches), strict=True):
            parts = iter(scored)
            found |= {index: [next(parts) for _ in units[index]] for index in batch}
        return [found[index] for index in range(len(units))]

    def in_step(self, learning: bool = False) -> AbstractContextManager[list[Tensor]]:
        """Goes around forward passes of which each rank may need a different number. Only FSDP needs it."""
        return self.route.lockstep(self._idle_pass, learning) if self.route.lockstep else nullcontext([])

    def hidden(
        self, tokens: Tensor, positions: Tensor, attend: Attend, keep: Tensor, project: Projector | None = None
    ) -> Tensor:
        """What the head would read at `keep`, when `attend` decides what each token sees."""
        embedded = self.sight.embedded(tokens)
        if self.route.path == "lean":
            decoder, recompute = self.transformer.get_decoder(), torch.is_grad_enabled() and self.memory.recompute
            embedded = decoder.embed_tokens(tokens) if embedded is None else embedded
            project = project or self.route.int8 or project_unmerged
            return lean_hidden(decoder, embedded, positions, attend, project, keep, recompute, self.route.compiler)
        # Any four-dimensional mask stops transformers from building its own.
        unused = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=tokens.device)
        read = {"input_ids": tokens[None]} if embedded is None else {"inputs_embeds": embedded[None]}
        read |= {"position_ids": positions[None], "attention_mask": unused}
        return self._at_head(project, **read, tiltyard_attend=attend)[keep]

    def stock(self, tokens: Tensor) -> Tensor:
        """What the head would read for one row, by the stock forward pass."""
        return self._at_head(None, **self.sight.stock_inputs(tokens[None]))

    def logits(self, hidden: Tensor, project: Projector | None = None) -> Tensor:
        """The model's own head, with whatever scaling or capping its forward pass adds afterwards."""
        head = self.transformer.get_output_embeddings()
        if self.route.linear_head and self.route.path == "lean":
            return (project or project_unmerged)(cast(hidden), head)[0]
        with self.using_projector(project):
            if self.route.linear_head:
                return head(hidden)
            with self._head_input(lambda _: hidden[None]):
                return self.transformer(input_ids=self.tensor([[0]]), use_cache=False).logits[0]

    def using_projector(self, project: Projector | None = None) -> AbstractContextManager[None]:
        return using_projector((project or project_unmerged) if self.route.fast_linears else None)

    def has_room_for_copies(self) -> bool:
        return 4 * sum(part.nbytes for part in self.parameters()) < self.hardware.free_memory()

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self.hardware.device)

    def _read(self, branches: Sequence[Branch]) -> tuple[Tensor, Tensor]:
        """(the distinct states that predict a trained token, which of them predicts each)."""
        read = [input_ids(branch) for branch in branches]
        sources = [np.flatnonzero(branch.trained) - 1 for branch in branches]
        if self._as_tree(branches):
            tree = build_tree(read)
            nodes = np.concatenate([path[source] for path, source in zip(tree.paths, sources, strict=True)])
            keep, at = map(self.tensor, np.unique(nodes, return_inverse=True))
            tokens, positions = self.tensor(tree.tokens), self.tensor(tree.positions)
            hidden, computed = (
                self.hidden(tokens, positions, windowed_attention(tree, self.route.windows), keep),
                len(tokens),
            )
        else:
            rows = [(ids, source) for ids, source in zip(read, sources, strict=True) if len(source)]
            hidden = torch.cat([self.stock(self.tensor(ids))[self.tensor(source)] for ids, source in rows])
            at, computed = torch.arange(len(hidden), device=hidden.device), sum(map(len, read))
        if torch.is_grad_enabled():
            self.tokens_given += sum(map(len, read))
            self.tokens_computed += computed
        return hidden, at

    def _idle_pass(self) -> Tensor:
        with self.hardware.autocast():
            return self.stock(self.tensor([0, 0]))

    def _as_tree(self, branches: Sequence[Branch]) -> bool:
        short = (
            self.route.path != "plain" and max(len(input_ids(branch)) for branch in branches) <= self.route.tree_limit
        )
        return short and all(self.sight.allows_tree(branch.ids) for branch in branches)

    def _at_head(self, project: Projector | None, **given: Any) -> Tensor:
        """Run the stock forward pass and take what reaches the head. FSDP needs it to finish, on one token."""
        caught = []

        def catch(hidden: Tensor) -> Tensor:
            caught.append(hidden[0])
            if not self.route.lockstep:  # Even one token reads all of the head's weights.
                raise _AtHead
            return hidden[:, :1].detach()

        with self._head_input(catch), self.using_projector(project), suppress(_AtHead):
            self.transformer(**given, use_cache=False)
        return caught[0]

    @contextmanager
    def _head_input(self, swap: Callable[[Tensor], Tensor]) -> Iterator[None]:
        with self.transformer.get_output_embeddings().register_forward_pre_hook(lambda _, given: (swap(given[0]),)):
            yield


def by_side(example: Example, parts: Iterator[Tensor]) -> list[Tensor]:
    """Take the values of an example's branches from `parts`, and join those of each side."""
    return [torch.cat([next(parts) for _ in side]) for side in example.sides]
