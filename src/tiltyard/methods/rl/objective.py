"""GRPO's objective: draw a group of completions for each prompt, and learn from how each fared against its group.

A draw's completions are divided among `DrawShape.parts` steps, and those steps are repeated `num_iterations` times. A
group is one prefix tree, so its prompt is computed once. `policy_loss.py` has the formulas.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice

import numpy as np
import torch
from torch import Tensor

from tiltyard.contestants.contestant import Answer
from tiltyard.contestants.language_model import LocalModel
from tiltyard.contestants.thinking import inside_thinking
from tiltyard.core import ranks
from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.migrations.runs import answer_without_prompt
from tiltyard.data.rendering.renderer import Branch
from tiltyard.data.rows.row import Row
from tiltyard.engine.tree import tree_size
from tiltyard.environments.episodes import Episode, play
from tiltyard.methods.rl.logs import SanityLog
from tiltyard.methods.rl.policy_loss import PolicyLoss, completion_weights
from tiltyard.methods.rl.reference import ReferencePolicy
from tiltyard.methods.rl.rewards import Rewards
from tiltyard.methods.rl.rollouts import (
    Group,
    TrainingSample,
    branches_of,
    by_sample,
    draw_figures,
    episodes_of,
    join_turns,
    reward_terms,
    tied,
)
from tiltyard.methods.rl.task_choice import Task, TaskHistory
from tiltyard.training.objective import LanguageObjective, Step, Tally
from tiltyard.training.order import Order
from tiltyard.training.run import Run
from tiltyard.training.settings import LoopSettings

# Each tree of a divided group reads the prompt again, so it may hold completions this many times as long.
_COMPLETION_TO_PROMPT_RATIO = 6
_TIED_DRAWS_TO_WARN = 5
# An importance weight undoes the sampler's rounding. The cap keeps a rare token from swamping the step.
_MAX_IMPORTANCE_WEIGHT = 2.0


@dataclass
class DrawShape:
    """How a draw's completions are grouped, divided and weighted."""

    group_size: int
    """Completions of each prompt."""
    parts: int = 1
    """How many steps a draw is divided among."""
    device_batch: int = 1
    """The completions that the bnpo loss averages over."""
    inner_kl_weight: float = 1.0
    """The factor on the KL penalty of tokens inside a thinking block."""


class Grpo(LanguageObjective):
    """The policy-gradient objective. The contestant `policy` answers with the very model that is trained."""

    def __init__(
        self,
        policy: LocalModel,
        rows: list[Row],
        rewards: Rewards,
        policy_loss: PolicyLoss,
        shape: DrawShape,
        log: SanityLog | None = None,
    ) -> None:
        super().__init__(policy.model, len(rows))
        self.policy = policy
        self.sampling = policy.sampling
        self.rows = rows
        self.rewards = rewards
        self.policy_loss = policy_loss
        self.settings = policy_loss.settings
        self.shape = shape
        self.log = log
        self.steps_per_draw = shape.parts * self.settings.num_iterations
        self.reference = ReferencePolicy(self.model) if self.settings.beta else None
        self.history = TaskHistory(len(rows), policy.settings.seed)

        # The latest draw.
        self.samples: list[TrainingSample] = []
        self._drawn_at_step: int | None = None
        self._draw_tally: Tally = {}
        self._tied_draws_in_a_row = 0

    def start(self, run: Run, settings: LoopSettings) -> None:
        """Record how the run samples and rewards, and tell the rewards how long it will be."""
        super().start(run, settings)
        run.update(sampling=vars(self.sampling), reward_weights=self.rewards.weights)
        self.rewards.trainer_state.max_steps = Order(self.size, settings, self.steps_per_draw).steps
        self._log_path = run.path / "completions.jsonl"

    def step(self, number: int, rows: Sequence[int]) -> Step:
        """Make a new draw if one is due, and cut this step's part of the draw into micro-batches."""
        # A step that ran out of memory is repeated, and then keeps its draw.
        if number % self.steps_per_draw == 0 and number != self._drawn_at_step:
            with self.history.undone_on_error():
                self._draw_tally = self._draw(number, rows)
            self._drawn_at_step = number
        tally = self._draw_tally if number == self._drawn_at_step else {}

        parts = np.array_split(range(len(self.samples)), self.shape.parts)
        samples = [self.samples[index] for index in parts[number % self.shape.parts]]
        lengths = [sample.length for sample in samples]
        weights = completion_weights(
            self.settings.loss_type,
            lengths,
            tokens_per_step=sum(sample.length for sample in self.samples) / self.shape.parts,
            max_length=self.sampling.max_new_tokens,
            device_batch=self.shape.device_batch,
        )
        for sample, weight in zip(samples, weights, strict=True):
            sample.weight = weight
        self._set_entropy_weights([sample for sample in samples if sample.branches])

        trees = self._trees(self._with_gradient(samples))
        batches = []
        for cut in self.model.cut([branches_of(tree) for tree in trees]):
            batches.append([sample for index in cut for sample in trees[index]])
        tokens = int(tally["length"][0]) if tally else sum(lengths)
        # The samples' weights already make the loss a mean, so there is nothing to divide by.
        return Step(batches, count=1, tokens=tokens, tally=tally)

    def loss(self, batch: list[TrainingSample]) -> tuple[Tensor, Tally]:
        """Return the weighted sum of the samples' policy losses, KL penalties and entropy bonuses."""
        settings = self.settings
        needs_entropy = bool(settings.entropy_coef)
        scores = self.model(branches_of(batch), self.sampling.temperature, needs_entropy)
        entropies = by_sample(batch, scores.entropy) if scores.entropy else []
        terms = []
        kls = []
        ratios = []
        # Every tensor in this loop is shaped [sampled token].
        for index, (sample, logprobs) in enumerate(zip(batch, by_sample(batch, scores.logprobs), strict=True)):
            old_logprobs = logprobs.detach() if sample.old_logprobs is None else sample.old_logprobs.to(logprobs)
            mask = 1 if sample.high_entropy is None else sample.high_entropy.to(logprobs)
            losses = self._token_losses(logprobs, old_logprobs, sample.advantage) * mask
            if sample.sampler_logprobs is not None:
                importance = (old_logprobs - sample.sampler_logprobs.to(old_logprobs)).exp()
                losses = losses * importance.clamp(max=_MAX_IMPORTANCE_WEIGHT)
            if sample.reference_logprobs is not None and sample.kl_scale is not None:
                kl = self._kl(logprobs, old_logprobs, sample.reference_logprobs.to(logprobs))
                losses = losses + settings.beta * sample.kl_scale.to(logprobs) * kl
                kls.append(kl.detach())
            terms.append(sample.weight * losses.sum())
            if settings.entropy_coef:
                terms.append(-sample.entropy_weight * (entropies[index] * mask).sum())
            ratios.append((logprobs.detach() - old_logprobs).exp())

        tally: Tally = {}
        if kls:
            tally["kl"] = _sum_and_count(kls)
        if self.steps_per_draw > 1:  # Otherwise every ratio is 1.
            tally["ratio"] = _sum_and_count(ratios)
        return torch.stack(terms).sum(), tally

    def after_step(self, done: int) -> None:
        """Move the reference towards the policy, if `sync_ref_model` says that it is time."""
        if self.reference and self.settings.sync_ref_model and done % self.settings.ref_model_sync_steps == 0:
            self.reference.move_towards_policy(self.settings.ref_model_mixup_alpha)

    def state(self) -> dict[str, Tensor]:
        """Return what a resumed run cannot compute again: the tasks' history, a moving reference, and an open draw."""
        state: dict[str, Tensor] = {}
        if self.settings.redraws:
            state["history"] = self.history.state()
        if self.reference and self.settings.sync_ref_model:
            state |= {f"reference/{name}": weight for name, weight in self.reference.weights.items()}
        if self.steps_per_draw > 1:
            for index, sample in enumerate(self.samples):
                state |= {f"sample{index}/{name}": tensor for name, tensor in sample.state().items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        """Take back what `state` returned."""
        if "history" in state:
            self.history.restore(state["history"])
        if self.reference and self.settings.sync_ref_model:
            for name, weight in self.reference.weights.items():
                weight.copy_(state[f"reference/{name}"])  # A checkpoint is read into main memory, whatever the device.
        by_owner = defaultdict[str, dict[str, Tensor]](dict)
        for key, tensor in state.items():
            owner, _, name = key.partition("/")
            by_owner[owner][name] = tensor
        self.samples = []
        while tensors := by_owner.get(f"sample{len(self.samples)}"):
            sample = TrainingSample.from_state(tensors)
            if (answer := answer_without_prompt(tensors)) is not None:
                prompt = self.policy.request(self.rows[sample.row]).prompt
                sample.branches = [Branch.of(prompt, answer)]
            self.samples.append(sample)

    def rollouts(self, step: int, tasks: Sequence[Task], redraw: int = 0) -> list[Group]:
        """Return a group of episodes, with their rewards, for each task. Each rank calls this with its own share."""
        size = self.shape.group_size
        seed = self.policy.settings.seed
        episode_numbers = range(redraw * size, (redraw + 1) * size)
        episode_tasks = [task for task in tasks for _ in episode_numbers]
        prompts = [self.rows[task.row] for task in episode_tasks]
        seeds = [(seed, step, task.row, number) for task in tasks for number in episode_numbers]
        environments = None
        if factory := self.rewards.environments:
            environments = [factory.new(self.rows[task.row], (seed, task.step)) for task in episode_tasks]
        try:
            episodes = sorted(play(self.policy, prompts, seeds, environments), key=lambda episode: episode.index)
        finally:
            self.policy.release()  # The weights are about to change, and the backward pass needs the memory.
        for episode in episodes:  # Its last turn may have found no room.
            episode.answers = [answer for answer in episode.answers if answer.branch]

        rewards = np.full((len(episodes), len(self.rewards.terms)), np.nan)  # [episode, term]
        answered = [episode for episode in episodes if episode.answers]
        if answered:
            rewards[[episode.index for episode in answered]] = self.rewards(answered, step)
        # Episodes go to the other ranks, and an environment cannot.
        episodes = [replace(episode, environment=None) for episode in episodes]
        scored = zip(episodes, rewards, strict=True)
        return [list(islice(scored, size)) for _ in tasks]

    def _draw(self, step: int, rows: Sequence[int]) -> Tally:
        """Replace `self.samples` with new ones for these rows, and return the draw's figures."""
        tasks = [Task(row, step) for row in rows]
        first_groups = self._play(step, tasks)
        groups = list(first_groups)
        redrawn = self._replace_tied_groups(step, tasks, groups)

        weights = self.rewards.weights
        episodes = episodes_of(groups)
        rewards = reward_terms(groups)  # [prompt, episode, term]
        by_group = self.policy_loss.advantages(rewards, np.array(list(weights.values())))
        advantages = np.asarray(by_group, float).ravel().tolist()
        episode_rows = [task.row for task in tasks for _ in range(self.shape.group_size)]
        self.samples = [
            self._as_sample(row, episode, advantage)
            for row, episode, advantage in zip(episode_rows, episodes, advantages, strict=True)
        ]

        if self.steps_per_draw > 1:
            for sample, logprobs in self._score(self._with_gradient(self.samples)):
                sample.old_logprobs = logprobs
        if self.reference:
            with self.reference.swapped_in():
                for sample, logprobs in self._score(self._with_gradient(self.samples)):
                    sample.reference_logprobs = logprobs

        if self.log:
            named_terms = [dict(zip(weights, terms, strict=True)) for group in rewards.tolist() for terms in group]
            self.log(self._log_path, step, zip(episodes, named_terms, advantages, strict=True))
        self._warn_of_ties(groups)
        # Groups that were drawn again were chosen for their rewards, and would bend the curve.
        tally = draw_figures(first_groups, weights, has_environment=bool(self.rewards.environments))
        if self.settings.redraws:
            tally["redrawn"] = (redrawn, 1)
            tally["still_tied"] = (int(tied(groups, weights).sum()), len(groups))
        return tally

    def _play(self, step: int, tasks: list[Task], redraw: int = 0) -> list[Group]:
        """Return a group for each task, played by all ranks together, and note which of them tied."""
        groups = ranks.spread(partial(self.rollouts, step, redraw=redraw), tasks)
        self.history.record(tasks, tied(groups, self.rewards.weights))
        return groups

    def _replace_tied_groups(self, step: int, tasks: list[Task], groups: list[Group]) -> int:
        """Do dynamic sampling, which changes `tasks` and `groups` in place. Return how many groups were drawn again."""
        redrawn = 0
        for redraw in range(1, self.settings.redraws + 1):
            tied_indices = np.flatnonzero(tied(groups, self.rewards.weights)).tolist()
            if not tied_indices:
                break
            new_tasks = self.history.choose(len(tied_indices), step, busy={task.row for task in tasks})
            new_groups = self._play(step, new_tasks, redraw)
            for index, task, group in zip(tied_indices, new_tasks, new_groups, strict=True):
                tasks[index] = task
                groups[index] = group
            redrawn += len(tied_indices)
        return redrawn

    def _warn_of_ties(self, groups: list[Group]) -> None:
        if tied(groups, self.rewards.weights).all():
            self._tied_draws_in_a_row += 1
        else:
            self._tied_draws_in_a_row = 0
        if self._tied_draws_in_a_row == _TIED_DRAWS_TO_WARN:
            warn(
                f"every group has tied for {_TIED_DRAWS_TO_WARN} draws, so rewards teach nothing. "
                "Use prompts that the model sometimes gets right, more generations, or a finer reward."
            )

    def _as_sample(self, row: int, episode: Episode, advantage: float) -> TrainingSample:
        answers = episode.answers
        if not answers or (answers[-1].cut_short and self.settings.mask_truncated_completions):
            return TrainingSample(row, branches=[], advantage=advantage)
        sample = TrainingSample(row, join_turns([answer.branch for answer in answers if answer.branch]), advantage)
        sampler_rounds = self.model.route.sampling == "int8" or self.model.hardware.dtype != torch.float32
        if sampler_rounds:
            sample.sampler_logprobs = torch.tensor([logprob for answer in answers for logprob in answer.logprobs])
        if self.reference:
            sample.kl_scale = torch.cat([self._kl_scale(answer) for answer in answers])
        return sample

    def _kl_scale(self, answer: Answer) -> Tensor:
        """Return each token's factor on the KL penalty, which is 1 outside a thinking block."""
        scale = torch.ones(len(answer.ids))
        if self.shape.inner_kl_weight != 1:
            without_stop_token = answer.ids if answer.cut_short else answer.ids[:-1]
            inside = inside_thinking(without_stop_token, self.model.renderer.detokenize, answer.opened)
            scale[np.flatnonzero(inside)] = self.shape.inner_kl_weight
        return scale

    def _with_gradient(self, samples: list[TrainingSample]) -> list[TrainingSample]:
        """Return the samples that are worth computing. One with no advantage is, only if the loss has another term."""
        has_other_term = self.settings.beta or self.settings.entropy_coef or self.policy_loss.learns_from_ties
        return [sample for sample in samples if sample.branches and (has_other_term or sample.advantage)]

    def _trees(self, samples: list[TrainingSample]) -> list[list[TrainingSample]]:
        """Return the samples in lists that each make one prefix tree: a group, or a part of one that is too large."""
        trees: list[list[TrainingSample]] = []
        for _, group in groupby(samples, key=lambda sample: sample.row):
            tokens_in_tree = math.inf  # So a group's first sample begins a new tree.
            for sample in group:
                prompt_tokens = int(sample.branches[0].trained.argmax())
                completion_tokens = tree_size(sample.branches) - prompt_tokens
                limit = max(self.model.memory.tokens, _COMPLETION_TO_PROMPT_RATIO * prompt_tokens)
                if tokens_in_tree + completion_tokens > limit:
                    trees.append([])
                    tokens_in_tree = 0
                trees[-1].append(sample)
                tokens_in_tree += completion_tokens
        return trees

    def _score(self, samples: list[TrainingSample], entropy: bool = False) -> list[tuple[TrainingSample, Tensor]]:
        """Return each sample with its tokens' log-probabilities, or their entropies, without gradients."""
        trees = self._trees(samples)
        scored = self.model.score_together([branches_of(tree) for tree in trees], self.sampling.temperature, entropy)
        pairs: list[tuple[TrainingSample, Tensor]] = []
        for tree, per_branch in zip(trees, scored, strict=True):
            pairs += zip(tree, by_sample(tree, per_branch), strict=True)
        return pairs

    def _set_entropy_weights(self, samples: list[TrainingSample]) -> None:
        """Mark the tokens that `top_entropy_quantile` keeps, and make the entropy bonus a mean over those.

        The quantile is that of the whole step, so micro-batches cannot change it.
        """
        kept_tokens = sum(sample.length for sample in samples)
        if self.settings.top_entropy_quantile < 1 and samples:
            scored = self._score(samples, entropy=True)
            all_entropies = torch.cat([entropies for _, entropies in scored])
            threshold = all_entropies.quantile(1 - self.settings.top_entropy_quantile)
            for sample, entropies in scored:
                sample.high_entropy = entropies >= threshold
            kept_tokens = int((all_entropies >= threshold).sum())
        for sample in samples:
            sample.entropy_weight = self.settings.entropy_coef / kept_tokens

    def _token_losses(self, logprobs: Tensor, old_logprobs: Tensor, advantage: float) -> Tensor:
        """Return the policy loss of each token, after a check, since a user's subclass may have computed it."""
        losses = self.policy_loss.token_losses(logprobs, old_logprobs, advantage)
        if not isinstance(losses, Tensor) or losses.shape != logprobs.shape or not losses.requires_grad:
            raise TiltyardError(
                f"{type(self.policy_loss).__name__}.token_losses must give one loss a token, computed from `logprobs`."
            )
        return losses

    def _kl(self, logprobs: Tensor, old_logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
        """Return Schulman's k3 estimate of KL(policy ‖ reference) at each token. It is never negative."""
        log_ratio = reference_logprobs - logprobs
        kl = log_ratio.expm1() - log_ratio
        if self.settings.use_bias_correction_kl:
            kl = kl * (logprobs - old_logprobs).exp()
        return kl


def _sum_and_count(tensors: list[Tensor]) -> tuple[float, float]:
    values = torch.cat(tensors)
    return values.sum().item(), len(values)
