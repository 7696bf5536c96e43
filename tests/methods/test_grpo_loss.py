"""The GRPO objective on fixed rollouts."""

from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from tiltyard.contestants.contestant import Answer
from tiltyard.contestants.language_model import LocalModel
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.contestants.thinking import inside_thinking
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import RenderSettings
from tiltyard.environments.episodes import Episode
from tiltyard.methods.rl.config import METHODS, load_config
from tiltyard.methods.rl.objective import DrawShape, Grpo
from tiltyard.methods.rl.policy_loss import PolicyLoss
from tiltyard.methods.rl.rewards import Rewards
from tiltyard.methods.rl.settings import PolicyLossSettings

PROMPTS = ["What is the sum", "Say yes", "The answer"]
WEIGHTS, LONGEST, END = [1.0, 0.5], 12, 2
_draw = np.random.default_rng(0)
COMPLETIONS = [[*_draw.integers(4, 256, size).tolist(), END][:LONGEST] for size in _draw.integers(1, 15, 12)]
REWARDS = _draw.random((12, 2)).round(2)
REWARDS[4:8], REWARDS[1, 1] = 0.25, np.nan


class Fixed(Grpo):
    def rollouts(self, step, tasks, redraw=0):
        answers = [self.answer(at // 4, ids) for at, ids in enumerate(COMPLETIONS)]
        return [list(zip(answers[at : at + 4], REWARDS[at : at + 4], strict=True)) for at in range(0, 12, 4)]

    def answer(self, row, ids):
        branch = Branch.of(self.model.renderer.tokenizer.encode(PROMPTS[row]), ids)
        return Episode(0, Row(), [Answer(0, "", ids[-1] != END, branch=branch)])


def token_sum(completion_ids):
    return [sum(ids) % 7 for ids in completion_ids]


def build(policy, inner=1.0, kind=Fixed, **settings):
    policy.renderer, method = Renderer(tiny.make_tokenizer(), RenderSettings()), PolicyLoss()
    method.settings = PolicyLossSettings(**settings)
    sections = {"rewards": {"functions": [token_sum] * 2}, "grpo": {"reward_weights": WEIGHTS}}
    rewards = Rewards(load_config(tiny.grpo_config("model", "out") | sections), Path())
    player = LocalModel(policy, AnswerSettings(max_new_tokens=LONGEST, temperature=0.7), measure=True)
    return kind(player, [Row(text=text) for text in PROMPTS], rewards, method, DrawShape(4, 1, 6, inner))


@torch.no_grad()
def nudge(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for _, part in sorted(model.named_parameters()):
        part += 0.02 * torch.randn(part.shape, generator=generator)


def term(at):
    return lambda **_: [None if np.isnan(value) else value for value in REWARDS[:, at]]


def total_loss(objective, number):
    return sum(objective.loss(batch)[0] for batch in objective.step(number, range(3)).batches)


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "grpo", "beta": 0.1},
        {"loss_type": "grpo", "beta": 0.1, "use_bias_correction_kl": True, "delta": 1.3},
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
        {"loss_type": "dapo", "epsilon_high": 0.28, "mask_truncated_completions": True},
        {"loss_type": "bnpo", "scale_rewards": "batch"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.03, "epsilon_high": 0.04},
        {"loss_type": "cispo", "epsilon_high": 1.2},
        {"loss_type": "sapo", "sapo_temperature_neg": 2.0},
        {"loss_type": "luspo", "importance_sampling_level": "sequence", "epsilon": 0.03},
        {"loss_type": "vespo", "vespo_k_neg": 1.5},
        {"loss_type": "dapo", "multi_objective_aggregation": "normalize_then_sum"},
        {"loss_type": "dapo", "top_entropy_quantile": 0.4, "entropy_coef": 0.05},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_loss_and_gradients_equal_trls(llama, tmp_path, settings):
    """The weights move after the reference is taken and again after sampling, so that ratios clip and KL counts."""
    settings = {"use_bias_correction_kl": False, "num_iterations": 2} | settings
    policy = tiny.make_model(llama, full=True)
    policy.memory.tokens = 40
    objective = build(policy, **settings)
    nudge(policy.transformer, 1)
    objective.step(0, range(3))
    nudge(policy.transformer, 2)
    ours = total_loss(objective, 1)

    # TRL takes the entropy's quantile and mean within a micro-batch, so there it gets the whole step as one.
    size = 12 if "entropy_coef" in settings else 6
    options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 12 // size, "num_generations": 4}
    options |= {"max_completion_length": LONGEST, "temperature": 0.7, "reward_weights": WEIGHTS, "use_cpu": True}
    config = GRPOConfig(tmp_path, bf16=False, gradient_checkpointing=False, report_to="none", **options, **settings)
    rows = [{"prompt": text} for text in PROMPTS for _ in range(4)]
    trainer = GRPOTrainer(str(llama), [term(0), term(1)], args=config, train_dataset=Dataset.from_list(rows))
    trainer._generate_single_turn = lambda *_, **__: (COMPLETIONS, None, None)
    trainer.current_gradient_accumulation_steps = 12 // size
    nudge(trainer.model.train(), 1)
    batch = trainer._generate_and_score_completions(rows)
    nudge(trainer.model, 2)
    parts = [{k: v[at : at + size] if v.ndim else v for k, v in batch.items()} for at in range(0, 12, size)]
    theirs = sum(trainer._compute_loss(trainer.model, part) for part in parts)

    assert [one.advantage for one in objective.samples] == pytest.approx(batch["advantages"].tolist(), abs=1e-4)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    expected = tiny.gradients(trainer.model, theirs)
    torch.testing.assert_close(tiny.gradients(policy.transformer, ours), expected, atol=2e-5, rtol=1e-3)


def test_rloo_equals_trls(llama, tmp_path):
    objective = build(policy := tiny.make_model(llama, full=True), **METHODS["rloo"], num_iterations=2)
    objective.step(0, range(3))
    nudge(policy.transformer, 2)
    ours = total_loss(objective, 1)
    options = {"per_device_train_batch_size": 12, "num_generations": 4, "max_completion_length": LONGEST, "beta": 0}
    options |= {"temperature": 0.7, "reward_weights": WEIGHTS, "use_cpu": True, "num_iterations": 2}
    config = RLOOConfig(tmp_path, bf16=False, gradient_checkpointing=False, report_to="none", **options)
    rows = [{"prompt": text} for text in PROMPTS for _ in range(4)]
    trainer = RLOOTrainer(str(llama), [term(0), term(1)], args=config, train_dataset=Dataset.from_list(rows))
    trainer._generate_single_turn = lambda *_, **__: COMPLETIONS
    batch = trainer.model.train() and trainer._generate_and_score_completions(rows)
    nudge(trainer.model, 2)
    theirs = trainer._compute_loss(trainer.model, batch)
    assert [one.advantage for one in objective.samples] == pytest.approx(batch["advantages"].tolist(), abs=1e-5)
    expected = tiny.gradients(trainer.model, theirs)
    torch.testing.assert_close(tiny.gradients(policy.transformer, ours), expected, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_ties_get_exactly_no_advantage(scale):
    """The second group ties only up to the order of a sum."""
    method = PolicyLoss()
    method.settings = PolicyLossSettings(scale_rewards=scale)
    rewards = np.array([[[0.1, 0.0]] * 3, [[0.1, 0.2], [0.3, 0.0], [0.0, 0.3]], [[1, np.nan], *[[np.nan] * 2] * 2]])
    assert not method.advantages(rewards, np.ones(2)).any()


def test_tied_groups_are_computed_only_when_there_is_a_penalty(llama):
    for beta, rows in ((0, {0, 2}), (0.1, {0, 1, 2})):
        step = build(tiny.make_model(llama), beta=beta).step(0, range(3))
        assert {one.row for batch in step.batches for one in batch} == rows
        assert step.tally["tied"] == (1, 3)


def test_a_group_divided_to_fit_gives_the_gradients_of_the_whole(llama, monkeypatch):
    monkeypatch.setattr("tiltyard.methods.rl.objective._COMPLETION_TO_PROMPT_RATIO", 1)
    policy, found = tiny.make_model(llama), []
    for budget in (4096, 12):
        policy.memory.tokens, objective = budget, build(policy, loss_type="dapo")
        found.append(tiny.gradients(policy, total_loss(objective, 0)))
    assert max(map(len, objective.step(0, range(3)).batches)) < 4
    torch.testing.assert_close(*found)


def test_the_first_ratio_is_one_and_the_first_kl_is_zero(models):
    """Scores are those of the sampling temperature, and GPT-2's dropout is off."""
    policy = tiny.make_model(models("gpt2"))
    objective = build(policy, kind=Grpo, beta=0.1, num_iterations=2)
    step = objective.step(0, range(3))
    for batch in step.batches:
        tally = objective.loss(batch)[1]
        assert (tally["ratio"][0] / tally["ratio"][1], tally["kl"][0]) == pytest.approx((1, 0), abs=1e-5)
    entropy = 0
    for one in objective.samples:
        torch.testing.assert_close(one.old_logprobs, tiny.plain_logprobs(policy.network, one.branches[0], 0.7))
        logits = policy.network(input_ids=policy.tensor(one.branches[0].ids[None])).logits[0, -one.length - 1 : -1]
        entropy += torch.distributions.Categorical(logits=logits / 0.7).entropy().sum().item()
    assert step.tally["entropy"][0] == pytest.approx(entropy, rel=1e-4)


@pytest.mark.parametrize(
    ("pieces", "opened", "expected"),
    [
        (["a", "<think>", "b", "c", "</think>", "d"], "", "001100"),
        (["<th", "ink>b", "c</", "think>"], "", "0110"),
        (["<redacted_thinking>", "b", "</redacted_thinking>", "<think>", "c"], "", "01001"),
        (["b", "</think>", "d"], "<think>", "100"),
        (["<think>", "</think>", "d"], "", "000"),
        (["<think>", b"\xc3", b"\xa9", "</think>", b"\xc3", b"\xa9"], "", "011000"),
    ],
)
def test_tokens_inside_thinking(pieces, opened, expected):
    pieces = [piece if isinstance(piece, bytes) else piece.encode() for piece in pieces]

    def detokenize(ids):
        return b"".join(pieces[at] for at in ids).decode(errors="replace")

    assert "".join(str(int(flag)) for flag in inside_thinking(range(len(pieces)), detokenize, opened)) == expected


def test_the_inner_weight_scales_the_penalty_inside_thinking_alone(llama):
    policy, encode = tiny.make_model(llama, full=True), tiny.make_tokenizer().encode
    before, inside, after = encode("<think>"), encode("one and two"), [*encode("</think>three"), END]

    class Thinker(Fixed):
        def rollouts(self, step, tasks, redraw=0):
            return [[(self.answer(0, before + inside + after), [0, 0])] * 4]

    objective = build(policy, inner=0.25, kind=Thinker, beta=2.0)
    branch = Branch.of(encode(PROMPTS[0]), before + inside + after)
    reference = tiny.plain_logprobs(policy.network, branch, 0.7).detach()
    nudge(policy.transformer, 1)
    gap = reference - tiny.plain_logprobs(policy.network, branch, 0.7)
    scale = torch.tensor([1] * len(before) + [0.25] * len(inside) + [1] * len(after))
    loss = sum(objective.loss(batch)[0] for batch in objective.step(0, [0]).batches)
    torch.testing.assert_close(loss, 2 * (scale * (gap.exp() - gap - 1)).mean())


def test_a_sampler_with_other_probabilities_is_corrected_for(llama):
    objective = build(tiny.make_model(llama))
    batches = objective.step(0, range(3)).batches
    plain = sum(objective.loss(batch)[0] for batch in batches)
    for shift, factor in ((0.5, np.exp(-0.5)), (-3, 2)):
        for one in objective.samples:
            one.sampler_logprobs = tiny.plain_logprobs(objective.model.network, one.branches[0], 0.7).detach() + shift
        torch.testing.assert_close(sum(objective.loss(batch)[0] for batch in batches), plain * factor)
