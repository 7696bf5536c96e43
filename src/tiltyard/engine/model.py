"""A causal language model, as a function from branches to the log-probabilities of their trained tokens.

`LanguageModel.forward` has three steps:

1. The branches are merged into a prefix tree (`tree.py`).
2. The decoder runs over the tree, with each token attending to its ancestors alone (`attention.py`). Hidden states are
   kept only where they predict a trained token.
3. The output layer, or head, turns those into log-probabilities without ever holding all their logits (`logprobs.py`).

A "trained" token is any whose log-probability is wanted, whether for a loss or only to score a text.

The model's `Route` says which of three paths step 2 takes. The lean path is our own decoder over the model's weights.
The tree path is the stock model, which means transformers' own code, with its attention replaced. The plain path is the
stock model on one row at a time, with no tree.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor, nn

from tiltyard.core import ranks
from tiltyard.data.rendering.examples import Example
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.engine import fast_linear
from tiltyard.engine.attention import Attend
from tiltyard.engine.decoder import lean_hidden
from tiltyard.engine.kernels.products import cast
from tiltyard.engine.logprobs import chunked_logprobs, linear_logprobs
from tiltyard.engine.memory import MemoryPlan
from tiltyard.engine.projectors import Projector, project_unmerged
from tiltyard.engine.route import Route
from tiltyard.engine.tree import Tree, build_tree, input_ids, micro_batches, tree_size
from tiltyard.engine.vision import Vision
from tiltyard.engine.windows import windowed_attention
from tiltyard.models.hardware import Hardware

# Micro-batches of twice the usual size are used if they compute less than this share of the tokens.
_WORTH_DOUBLING = 0.9
# There is room to copy the weights if this many times their size is free.
_ROOM_FOR_COPIES = 4


@dataclass
class TokenScores:
    """What a forward pass gives: for each branch, a tensor with one value per trained token."""

    logprobs: Sequence[Tensor]
    entropy: Sequence[Tensor] | None
    """The entropy of the distribution that predicts each token. See `LanguageModel.forward` for when it is None."""


class LanguageModel(nn.Module):
    """A transformers or PEFT model, with what is needed to compute it on prefix trees. `load.py` opens one."""

    def __init__(self, network: Any, hardware: Hardware, route: Route, renderer: Any = None) -> None:
        super().__init__()
        self.network = network  # Checkpoints name their tensors after this attribute.
        self.hardware = hardware
        self._route = route
        self.renderer: Renderer = renderer
        self.activation_dtype = torch.float32 if route.linears else hardware.dtype
        """The type of what passes between the products, and of the sampler's cache."""
        self.memory = MemoryPlan(self.transformer, replace(hardware, dtype=self.activation_dtype))
        self.vision = Vision(self.transformer, hardware, route, renderer, self.stock_hidden, self._tree_hidden)
        # Counts over all passes with gradients. The tokens that were given and not computed were shared in a tree.
        self.tokens_given = 0
        self.tokens_computed = 0

    @property
    def route(self) -> Route:
        """The fast paths that this model takes."""
        return self._route

    @property
    def transformer(self) -> Any:
        """The transformers model, without PEFT's wrapper. An adapter's layers are still inside it."""
        return self.network.get_base_model() if isinstance(self.network, PeftModel) else self.network

    @property
    def config(self) -> Any:
        """The config of the text decoder."""
        return self.transformer.config.get_text_config()

    def rerouted(self, **changes: Any) -> "LanguageModel":
        """Return a model with the same weights, and with these fields of its route changed."""
        return LanguageModel(self.network, self.hardware, replace(self.route, **changes), self.renderer)

    # One forward pass.

    def forward(
        self, branches: Sequence[Branch], temperature: float = 1.0, entropy_gradient: bool = False
    ) -> TokenScores:
        """Return the log-probabilities of each branch's trained tokens.

        With `entropy_gradient`, the entropy is always given, and can be differentiated. Otherwise it may have no
        gradient, and may be None when gradients are off.
        """
        counts = [branch.count for branch in branches]
        if not sum(counts):
            empty = torch.zeros(0, device=self.hardware.device).split(counts)
            return TokenScores(empty, empty)

        targets = self.tensor(np.concatenate([branch.ids[branch.trained] for branch in branches]))
        with self.hardware.autocast():
            hidden, state_index = self._predicting_states(branches)
            if self.route.linear_head and not entropy_gradient:
                weight = self.transformer.get_output_embeddings().weight
                route = self.route
                with self._rounding_only_products():
                    logprobs, entropy = linear_logprobs(
                        hidden.float() / temperature, weight, state_index, targets, route.compiler, route.linears
                    )
            else:

                def scaled_logits(states: Tensor) -> Tensor:
                    return self.logits(states).float() / temperature

                vocab_size = self.config.vocab_size
                logprobs, entropy = chunked_logprobs(scaled_logits, vocab_size, hidden, state_index, targets)
        return TokenScores(logprobs.split(counts), None if entropy is None else entropy.split(counts))

    def states(self, branches: Sequence[Branch]) -> Tensor:
        """Return the hidden state from which the head predicts each trained token, shaped [trained token, width]."""
        with self.hardware.autocast():
            hidden, state_index = self._predicting_states(branches)
        return hidden[state_index]

    def _predicting_states(self, branches: Sequence[Branch]) -> tuple[Tensor, Tensor]:
        """Return the hidden states that predict trained tokens, and for each trained token the index of its state.

        They are shaped [state, width] and [trained token]. There may be fewer states than tokens: the last state of a
        shared prompt predicts the first token of each of its answers.
        """
        sequences = [input_ids(branch) for branch in branches]
        # A token is predicted from the position before it.
        predictors = [np.flatnonzero(branch.trained) - 1 for branch in branches]

        if self._can_use_tree(branches):
            tree = build_tree(sequences)
            nodes = np.concatenate([path[positions] for path, positions in zip(tree.paths, predictors, strict=True)])
            distinct_nodes, state_index = map(self.tensor, np.unique(nodes, return_inverse=True))
            hidden = self._tree_hidden(tree, keep=distinct_nodes)
            computed = len(tree.tokens)
        else:
            rows = [(ids, positions) for ids, positions in zip(sequences, predictors, strict=True) if len(positions)]
            hidden = torch.cat([self.stock_hidden(self.tensor(ids))[self.tensor(positions)] for ids, positions in rows])
            state_index = torch.arange(len(hidden), device=hidden.device)
            computed = sum(map(len, sequences))

        if torch.is_grad_enabled():
            self.tokens_given += sum(map(len, sequences))
            self.tokens_computed += computed
        return hidden, state_index

    def _can_use_tree(self, branches: Sequence[Branch]) -> bool:
        if self.route.path == "plain":
            return False
        longest = max(len(input_ids(branch)) for branch in branches)
        return longest <= self.route.tree_limit and all(self.vision.allows_tree(branch.ids) for branch in branches)

    def _tree_hidden(self, tree: Tree, keep: Tensor) -> Tensor:
        """Return the final hidden states of the tree's nodes at the indices `keep`."""
        attend = windowed_attention(tree, self.route.windows)
        return self.hidden(self.tensor(tree.tokens), self.tensor(tree.positions), attend, keep)

    # The decoder and the head, which the sampler calls too.

    def hidden(
        self, tokens: Tensor, positions: Tensor, attend: Attend, keep: Tensor, project: Projector | None = None
    ) -> Tensor:
        """Run the decoder, and return the final hidden states at the indices `keep`, shaped [kept token, width].

        `tokens` and `positions` are shaped [token]. `attend` computes attention, and so decides what each token sees:
        its ancestors in a tree, or the sampler's cache. `project` computes the linear layers. The sampler passes one
        that has the adapter merged into the weights.
        """
        embeddings = self.vision.embeddings_with_images(tokens)
        if self.route.path == "lean":
            decoder = self.transformer.get_decoder()
            if embeddings is None:
                embeddings = decoder.embed_tokens(tokens)
            project = project or self.route.int8 or self._unmerged
            recompute = torch.is_grad_enabled() and self.memory.recompute
            compiler = self.route.compiler
            with self._rounding_only_products():
                return lean_hidden(decoder, embeddings, positions, attend, project, keep, recompute, compiler)

        # Any four-dimensional mask stops transformers from building its own.
        unused_mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=tokens.device)
        inputs = {"input_ids": tokens[None]} if embeddings is None else {"inputs_embeds": embeddings[None]}
        return self._run_up_to_head(
            project, **inputs, position_ids=positions[None], attention_mask=unused_mask, tiltyard_attend=attend
        )[keep]

    def stock_hidden(self, tokens: Tensor) -> Tensor:
        """Return the final hidden states of one row by the stock forward pass, shaped [token, width]."""
        return self._run_up_to_head(project=None, **self.vision.stock_inputs(tokens[None]))

    def logits(self, hidden: Tensor, project: Projector | None = None) -> Tensor:
        """Return the logits of hidden states, shaped [state, vocabulary], with any scale or cap that the model adds."""
        head = self.transformer.get_output_embeddings()
        if self.route.linear_head and self.route.path == "lean":
            project = project or self._unmerged
            with self._rounding_only_products():
                return project(cast(hidden) if self.route.linears is None else hidden.float(), head)[0]
        with self.using_projector(project):
            if self.route.linear_head:
                return head(hidden)
            # Only the stock forward pass knows what follows the head. So it runs on one dummy token, and the head is
            # handed our states in place of that token's.
            with self._replacing_head_input(lambda _: hidden[None]):
                return self.transformer(input_ids=self.tensor([[0]]), use_cache=False).logits[0]

    def using_projector(self, project: Projector | None = None) -> AbstractContextManager[None]:
        """Return a context in which `project` computes the stock model's linear layers, if the route allows that."""
        if not self.route.fast_linears:
            return fast_linear.using_projector(None)
        return fast_linear.using_projector(project or self._unmerged)

    @property
    def _unmerged(self) -> Projector:
        """The projector that reads the weights as they are now, in the route's arithmetic."""
        return partial(project_unmerged, linears=self.route.linears) if self.route.linears else project_unmerged

    def _rounding_only_products(self) -> AbstractContextManager[Any]:
        """Return a context that turns autocast off, if the C kernels do the rounding."""
        return torch.autocast("cpu", enabled=False) if self.route.linears else nullcontext()

    def _run_up_to_head(self, project: Projector | None, **inputs: Any) -> Tensor:
        """Run the stock forward pass on one row, and return the hidden states that reach the head."""
        captured = []

        def capture(hidden: Tensor) -> Tensor:
            captured.append(hidden[0])
            if self.route.lockstep:  # FSDP needs the pass to finish, which it does on one token.
                return hidden[:, :1].detach()
            raise _ReachedHead  # Even one token would read all of the head's weights.

        with self._replacing_head_input(capture), self.using_projector(project), suppress(_ReachedHead):
            self.transformer(**inputs, use_cache=False)
        return captured[0]

    @contextmanager
    def _replacing_head_input(self, replacement: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Within this context, the head reads `replacement(hidden)` in place of `hidden`."""

        def hook(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
            return (replacement(args[0]),)

        with self.transformer.get_output_embeddings().register_forward_pre_hook(hook):
            yield

    # Work that takes several passes. A unit is some branches that must be in the same pass.

    def cut(self, units: Sequence[Sequence[Branch]]) -> list[list[int]]:
        """Split `units` into micro-batches of indices, with an equal number for each rank where the units allow.

        Every rank calls this with the same units. Each micro-batch computes a shared prefix again, so they are made
        twice as large where memory allows that and it saves enough.
        """
        usual = micro_batches(units, self.memory.tokens, ranks.size())
        if not self.memory.may_double or len(usual) < 2:
            return usual
        # The plain path shares nothing, so it would hold every row of a larger tree whole.
        if not self._can_use_tree([branch for unit in units for branch in unit]):
            return usual
        doubled = micro_batches(units, 2 * self.memory.tokens, ranks.size())

        def computed_tokens(batches: list[list[int]]) -> int:
            return sum(tree_size(_branches_of(units, batch)) for batch in batches)

        return doubled if computed_tokens(doubled) < _WORTH_DOUBLING * computed_tokens(usual) else usual

    def score(self, units: Sequence[Sequence[Branch]], temperature: float = 1.0) -> Iterator[tuple[int, list[Tensor]]]:
        """Yield each unit's index and its branches' log-probabilities, in any order and without gradients."""
        for batch in micro_batches(units, self.memory.tokens):
            with torch.no_grad():
                logprobs = iter(self(_branches_of(units, batch), temperature).logprobs)
            for index in batch:
                yield index, [next(logprobs) for _ in units[index]]

    def score_together(
        self, units: Sequence[Sequence[Branch]], temperature: float = 1.0, entropy: bool = False
    ) -> list[list[Tensor]]:
        """Return for each unit its branches' log-probabilities, or their entropies, on the CPU and without gradients.

        Every rank calls this with the same units, computes a share of them, and gets all the results.
        """

        def on_cpu(scores: TokenScores) -> list[Tensor]:
            by_branch = scores.entropy if entropy and scores.entropy else scores.logprobs
            return [values.to("cpu", copy=True) for values in by_branch]

        def score_share(share: Sequence[list[int]]) -> list[list[Tensor]]:
            with torch.no_grad(), self.lockstep():
                scores = [self(_branches_of(units, batch), temperature, entropy) for batch in share]
            return [on_cpu(of_batch) for of_batch in scores]

        batches = self.cut(units)
        by_unit: dict[int, list[Tensor]] = {}
        for batch, results in zip(batches, ranks.spread(score_share, batches), strict=True):
            by_branch = iter(results)
            for index in batch:
                by_unit[index] = [next(by_branch) for _ in units[index]]
        return [by_unit[index] for index in range(len(units))]

    def lockstep(self, learning: bool = False) -> AbstractContextManager[list[Tensor]]:
        """Return a context for forward passes of which each rank may need a different number.

        It does nothing unless FSDP has split the model. A rank with less work then makes dummy passes, as `Lockstep` in
        `gpu/sharding.py` describes.
        """
        if self.route.lockstep:
            return self.route.lockstep(self._idle_pass, learning)
        return nullcontext([])

    def _idle_pass(self) -> Tensor:
        """Run a forward pass on dummy tokens, for a rank that has no work while others do."""
        with self.hardware.autocast():
            return self.stock_hidden(self.tensor([0, 0]))

    # The device.

    def has_room_for_copies(self) -> bool:
        """Return whether the device can easily hold further copies of the weights."""
        weight_bytes = sum(parameter.nbytes for parameter in self.parameters())
        return _ROOM_FOR_COPIES * weight_bytes < self.hardware.free_memory()

    def tensor(self, values: Any) -> Tensor:
        """Return integers, such as token ids or indices, as a tensor on the model's device."""
        return torch.as_tensor(values, dtype=torch.long, device=self.hardware.device)


class _ReachedHead(Exception):
    """Stops a stock forward pass before it computes any logits."""


def by_side(example: Example, by_branch: Iterator[Tensor]) -> list[Tensor]:
    """Take a tensor for each of an example's branches from `by_branch`, and return those of each side joined.

    These are not the sides of a duel. A preference pair has two, chosen and rejected, and any other row has one.
    """
    return [torch.cat([next(by_branch) for _ in side]) for side in example.sides]


def _branches_of(units: Sequence[Sequence[Branch]], batch: list[int]) -> list[Branch]:
    return [branch for index in batch for branch in units[index]]
