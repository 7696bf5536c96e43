"""GRPO: draw groups of completions, then learn from how each fared against the rest of its group."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, groupby, islice

import numpy as np
import torch
from torch import Tensor

from tiltyard.contestants.contestant import Answer
from tiltyard.contestants.language_model import LocalModel
from tiltyard.contestants.thinking import inside_thinking
from tiltyard.core import ranks
from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rendering.renderer import Branch
from tiltyard.data.rows.row import Row
from tiltyard.engine.tree import tree_size
from tiltyard.environments.episodes import Episode
from tiltyard.methods.rl.groups import Group, figures, terms_of, tied
from tiltyard.methods.rl.logs import SanityLog
from tiltyard.methods.rl.policy_loss import PolicyLoss, completion_weights
from tiltyard.methods.rl.reference import Reference
from tiltyard.methods.rl.rewards import Rewards
from tiltyard.methods.rl.rollouts import Sample, branches_of, by_sample, chained
from tiltyard.training.objective import LanguageObjective, Step, Tally
from tiltyard.training.order import Order
from tiltyard.training.run import Run
from tiltyard.training.settings import LoopSettings

# Each part of a divided group reads the prompt again, so it may hold completions this many times as long.
_COMPLETION_TO_PROMPT_RATIO = 6
_TIED_DRAWS = 5
# An importance weight undoes the sampler's rounding. The cap keeps a rare token from swamping the step.
_LARGEST_CORRECTION = 2.0


@dataclass
class DrawShape:
    group: int
    """Completions of each prompt."""
    parts: int = 1
    """How many steps a draw is divided among."""
    device_batch: int = 1
    """The completions that the bnpo loss averages over."""
    inner_kl_weight: float = 1.0


class Grpo(LanguageObjective):
    """`player` answers with the very model that is trained."""

    log: SanityLog | None = None

    def __init__(
        self, player: LocalModel, rows: list[Row], rewards: Rewards, method: PolicyLoss, shape: DrawShape
    ) -> None:
        super().__init__(player.model, len(rows))
        self.player, self.rows, self.rewards, self.sampling = player, rows, rewards, player.sampling
        self.method, self.settings, self.shape = method, method.settings, shape
        self.steps_per_draw = shape.parts * self.settings.num_iterations
        self.reference = Reference(self.model) if self.settings.beta else None
        self.samples: list[Sample] = []
        self.drawn: dict[int, Tally] = {}
        self.tied_draws = 0

    def start(self, run: Run, settings: LoopSettings) -> None:
        super().start(run, settings)
        run.update(sampling=vars(self.sampling), reward_weights=self.rewards.weights)
        self.rewards.trainer.max_steps = Order(self.size, settings, self.steps_per_draw).steps
        self.path = run.path / "completions.jsonl"

    def rollouts(self, step: int, rows: Sequence[int], redraw: int = 0) -> list[Group]:
        """For each row, a group of episodes with their rewards. Each rank calls this with its own share."""
        size, salt = self.shape.group, (self.player.settings.seed, step)
        asked = [(row, draw) for row in rows for draw in range(redraw * size, (redraw + 1) * size)]
        seeds = [(*salt, *one) for one in asked]
        try:
            played = self.rewards.environments.play(self.player, [self.rows[row] for row, _ in asked], seeds, salt)
            episodes = sorted(played, key=lambda episode: episode.index)
        finally:
            self.player.release()  # The weights are about to change, and the backward pass needs the memory.
        for one in episodes:  # Its last turn may have found no room.
            one.answers = [said for said in one.answers if said.branch]
        rewards = np.full((len(episodes), len(self.rewards.terms)), np.nan)
        if answered := [one for one in episodes if one.answers]:
            rewards[[one.index for one in answered]] = self.rewards(answered, step)
        # Episodes go to the other ranks, and an environment cannot.
        scored = zip([replace(one, environment=None) for one in episodes], rewards, strict=True)
        return [list(islice(scored, size)) for _ in rows]

    def step(self, number: int, rows: Sequence[int]) -> Step:
        if number % self.steps_per_draw == 0 and number not in self.drawn:  # A step may be repeated in less memory.
            self.drawn = {number: self._draw(number, rows)}
        tally = self.drawn.get(number, {})
        own, parts = self.settings, self.shape.parts
        samples = [self.samples[at] for at in np.array_split(range(len(self.samples)), parts)[number % parts]]
        lengths, tokens = [one.length for one in samples], sum(one.length for one in self.samples) / parts
        longest = self.sampling.max_new_tokens
        weights = (
            completion_weights(own.loss_type, lengths, tokens, longest, self.shape.device_batch) if samples else []
        )
        for one, weight in zip(samples, weights, strict=True):
            one.weight = weight
        self._weigh_entropy([one for one in samples if one.branches])
        groups = self._groups(samples)
        cuts = self.model.cut([branches_of(group) for group in groups])
        batches = [[one for at in cut for one in groups[at]] for cut in cuts]
        return Step(batches, 1, int(tally["length"][0]) if tally else sum(lengths), tally)

    def loss(self, batch: list[Sample]) -> tuple[Tensor, Tally]:
        own = self.settings
        scores = self.model(branches_of(batch), self.sampling.temperature, bool(own.entropy_coef))
        totals, divergence, drift = [], [], []
        entropies = by_sample(batch, scores.entropy) if scores.entropy else []
        for at, (one, logprobs) in enumerate(zip(batch, by_sample(batch, scores.logprobs), strict=True)):
            old = logprobs.detach() if one.old is None else one.old.to(logprobs)
            counted = 1 if one.uncertain is None else one.uncertain.to(logprobs)
            losses = self._token_losses(logprobs, old, one.advantage) * counted
            if one.sampled is not None:
                losses = losses * (old - one.sampled.to(old)).exp().clamp(max=_LARGEST_CORRECTION)
            if one.reference is not None and one.kl_scale is not None:
                gap = one.reference.to(logprobs) - logprobs
                kl = gap.expm1() - gap
                kl = kl * (logprobs - old).exp() if own.use_bias_correction_kl else kl
                losses = losses + own.beta * one.kl_scale.to(logprobs) * kl
                divergence.append(kl.detach())
            totals.append(one.weight * losses.sum())
            if own.entropy_coef:
                totals.append(-one.entropy_weight * (entropies[at] * counted).sum())
            drift.append((logprobs.detach() - old).exp())
        measured = {"kl": divergence, "ratio": drift if self.steps_per_draw > 1 else []}
        joined = {name: torch.cat(parts) for name, parts in measured.items() if parts}
        return torch.stack(totals).sum(), {name: (part.sum().item(), len(part)) for name, part in joined.items()}

    def after_step(self, done: int) -> None:
        if self.reference and self.settings.sync_ref_model and done % self.settings.ref_model_sync_steps == 0:
            self.reference.follow(self.settings.ref_model_mixup_alpha)

    def state(self) -> dict[str, Tensor]:
        """A reference that moves, and rollouts that later steps will use."""
        moving = self.reference.weights if self.reference and self.settings.sync_ref_model else {}
        state = {f"reference/{name}": part for name, part in moving.items()}
        for at, one in enumerate(self.samples if self.steps_per_draw > 1 else ()):
            state |= {f"sample{at}/{name}": part for name, part in one.state().items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        if self.reference and self.settings.sync_ref_model:
            for name, part in self.reference.weights.items():
                part.copy_(state[f"reference/{name}"])  # A checkpoint is read into main memory, whatever the device.
        self.samples, stored = [], defaultdict[str, dict[str, Tensor]](dict)
        for name, part in state.items():
            stored[name.partition("/")[0]][name.partition("/")[2]] = part
        while own := stored.get(f"sample{len(self.samples)}"):
            self.samples.append(one := Sample.restored(own))
            if "ids" in own:  # Earlier checkpoints hold only the answer.
                one.branches = [Branch.of(self.player.request(self.rows[one.row]).prompt, own["ids"])]

    def _draw(self, number: int, rows: Sequence[int]) -> Tally:
        first = ranks.spread(partial(self.rollouts, number), rows)
        rows, groups, redrawn = self._untied(number, list(rows), list(first))
        episodes, rewards = [one for group in groups for one, _ in group], terms_of(groups)
        asked, weights = [row for row in rows for _ in range(self.shape.group)], self.rewards.weights
        advantages = np.asarray(self.method.advantages(rewards, np.array([*weights.values()])), float).ravel().tolist()
        self.samples = [self._sample(*one) for one in zip(asked, episodes, advantages, strict=True)]
        if self.steps_per_draw > 1:
            for one, logprobs in self._measure(self._groups(self.samples)):
                one.old = logprobs
        if self.reference:
            with self.reference.in_place():
                for one, logprobs in self._measure(self._groups(self.samples)):
                    one.reference = logprobs
        if self.log:
            terms = [dict(zip(weights, one, strict=True)) for group in rewards.tolist() for one in group]
            self.log(self.path, number, zip(episodes, terms, advantages, strict=True))
        self.tied_draws = self.tied_draws + 1 if tied(groups, weights).all() else 0
        if self.tied_draws == _TIED_DRAWS:
            warn(
                f"every group has tied for {_TIED_DRAWS} draws, so rewards teach nothing. "
                "Use prompts that the model sometimes gets right, more generations, or a finer reward."
            )
        # Groups that were drawn again were kept for their rewards, and would bend the curve.
        tally = figures(first, weights, bool(self.rewards.environments))
        return tally | ({"redrawn": (redrawn, 1)} if self.settings.redraws else {})

    def _untied(self, number: int, rows: list[int], groups: list[Group]) -> tuple[list[int], list[Group], int]:
        """Dynamic sampling. A prompt that tied is likely to tie again, so others take its place while there are any."""
        order, redrawn = np.random.default_rng([self.player.settings.seed, number]).permutation(self.size).tolist(), 0
        others = cycle([row for row in order if row not in rows] or order)
        for redraw in range(1, self.settings.redraws + 1):
            if not (places := np.flatnonzero(tied(groups, self.rewards.weights)).tolist()):
                break
            fresh, redrawn = list(islice(others, len(places))), redrawn + len(places)
            drawn = ranks.spread(partial(self.rollouts, number, redraw=redraw), fresh)
            for at, row, group in zip(places, fresh, drawn, strict=True):
                rows[at], groups[at] = row, group
        return rows, groups, redrawn

    def _sample(self, row: int, episode: Episode, advantage: float) -> Sample:
        answers = episode.answers
        if not answers or (answers[-1].cut_short and self.settings.mask_truncated_completions):
            return Sample(row, [], advantage)
        one = Sample(row, chained([said.branch for said in answers if said.branch]), advantage)
        if self.model.route.int8 or self.model.hardware.dtype != torch.float32:
            one.sampled = torch.tensor([x for said in answers for x in said.logprobs])
        one.kl_scale = torch.cat(list(map(self._kl_scale, answers))) if self.reference else None
        return one

    def _kl_scale(self, said: Answer) -> Tensor:
        scale = torch.ones(len(said.ids))
        if self.shape.inner_kl_weight != 1:
            inside = inside_thinking(
                said.ids if said.cut_short else said.ids[:-1], self.model.renderer.spell, said.opened
            )
            scale[np.flatnonzero(inside)] = self.shape.inner_kl_weight
        return scale

    def _groups(self, samples: list[Sample], every: bool = False) -> list[list[Sample]]:
        """The completions that have a gradient, by prompt. A group stays in one tree, so a large one is divided."""
        every = every or bool(self.settings.beta or self.settings.entropy_coef or self.method.learns_from_ties)
        useful = [one for one in samples if one.branches and (every or one.advantage)]
        groups: list[list[Sample]] = []
        for _, group in groupby(useful, key=lambda one: one.row):
            filled = np.inf
            for one in group:
                prompt = int(one.branches[0].trained.argmax())
                room, own = (
                    max(self.model.memory.tokens, _COMPLETION_TO_PROMPT_RATIO * prompt),
                    tree_size(one.branches) - prompt,
                )
                if (filled := filled + own) > room:
                    groups.append([])
                    filled = own
                groups[-1].append(one)
        return groups

    def _measure(self, groups: list[list[Sample]], entropy: bool = False) -> list[tuple[Sample, Tensor]]:
        units = [branches_of(group) for group in groups]
        scored = self.model.score_together(units, self.sampling.temperature, entropy)
        return [
            pair
            for group, parts in zip(groups, scored, strict=True)
            for pair in zip(group, by_sample(group, parts), strict=True)
        ]

    def _weigh_entropy(self, samples: list[Sample]) -> None:
        """The quantile is that of the whole step, so micro-batches cannot change it."""
        own, counted = self.settings, sum(one.length for one in samples)
        if own.top_entropy_quantile < 1 and samples:
            measured = self._measure(self._groups(samples, every=True), entropy=True)
            bar = torch.cat([entropy for _, entropy in measured]).quantile(1 - own.top_entropy_quantile)
            for one, entropy in measured:
                one.uncertain = entropy >= bar
            counted = sum(int((entropy >= bar).sum()) for _, entropy in measured)
        for one in samples:
            one.entropy_weight = own.entropy_coef / counted

    def _token_losses(self, logprobs: Tensor, old: Tensor, advantage: float) -> Tensor:
        losses = self.method.token_losses(logprobs, old, advantage)
        if not isinstance(losses, Tensor) or losses.shape != logprobs.shape or not losses.requires_grad:
            raise TiltyardError(
                f"{type(self.method).__name__}.token_losses must give one loss a token, computed from `logprobs`."
            )
        return losses
