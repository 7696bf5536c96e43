"""GRPO over whole episodes, held to the stock forward pass of each turn."""

import shutil
from pathlib import Path

import pytest
import tiny
import torch

import tiltyard
from tiltyard import TiltyardError
from tiltyard.core.storage import read_log
from tiltyard.methods.rl.config import load_config
from tiltyard.methods.rl.grpo import grpo_job
from tiltyard.methods.rl.task_choice import Task, TaskHistory

pytestmark = pytest.mark.usefixtures("no_charts")

REWRITING = tiny.CHATML.replace("m['content']", "'(said) ' * (m['role'] == 'assistant') + m['content']")


def config(model, out, **sections):
    environment = {"class_path": "worlds:Echo", "max_turns": 3}
    return tiny.grpo_config(model, out) | {"environment": environment, "rewards": {}} | sections


def objective_of(sections, changes):
    objective = grpo_job(load_config(sections, changes), Path()).objective()
    objective.log = None
    return objective


@pytest.mark.parametrize("template", [tiny.CHATML, REWRITING], ids=["keeps", "rewrites"])
def test_training_reads_each_turns_sampled_tokens_behind_what_it_really_read(tmp_path, template):
    model = tiny.save_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(template))
    objective = objective_of(config(model, tmp_path / "run"), ["generation.max_completion_length=1", "grpo.redraws=0"])
    episodes = [one for group in objective.rollouts(0, [Task(0, 0), Task(1, 0)]) for one, _ in group]
    ours = sum(objective.loss(batch)[0] for batch in objective.step(0, [0, 1]).batches)
    network, theirs, tokens = objective.model.network, 0, 0
    for episode, sample in zip(episodes, objective.samples, strict=True):
        for said in episode.answers:
            logprobs = tiny.plain_logprobs(network, said.branch, 0.9)
            assert said.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)
            theirs, tokens = theirs - sample.advantage * logprobs.sum(), tokens + len(said.ids)
    torch.testing.assert_close(
        tiny.gradients(network, ours), tiny.gradients(network, theirs / tokens), atol=1e-5, rtol=1e-3
    )
    branches = sum(len(one.branches) for one in objective.samples)
    assert tokens > 8 and (branches == tokens if template == REWRITING else 8 < branches < tokens)


def test_a_run_of_episodes_resumes_exactly_and_ends_with_a_duel_in_the_environment(llama, tmp_path):
    changes = [
        "trainer.max_steps=6",
        "trainer.save_steps=3",
        "grpo.num_iterations=2",
        "grpo.beta=0.1",
        "data.holdout=4",
    ]
    whole = tiltyard.grpo(config(llama, tmp_path / "whole"), changes)
    shutil.copytree(whole.out, tmp_path / "broken")
    shutil.rmtree(tmp_path / "broken/checkpoints/step-00000006")
    broken = tiltyard.grpo(config(llama, tmp_path / "broken"), changes)
    torch.testing.assert_close(tiny.weights(broken.out), tiny.weights(whole.out), atol=0, rtol=0)
    assert (
        tiny.column(whole.out, "reward") == tiny.column(whole.out, "reward_Echo")
        and min(tiny.column(whole.out, "turns")) > 1
    )
    assert (whole.duel.n, whole.duel.figures["king"]["turns"] > 1) == (4, True)
    assert "Turns in an episode" in (whole.out / "report.html").read_text()


def test_a_class_that_draws_its_tasks_needs_no_data_and_trls_rewards_see_its_instances(llama, tmp_path):
    seen = []

    def note(environments, prompts, completions, **_):
        seen.extend(
            (one.target, asked[-1]["content"], said[-1]["role"])
            for one, asked, said in zip(environments, prompts, completions, strict=True)
        )
        return [1] * len(completions)

    sections = {"environment": {"class_path": "worlds:Drawn", "kwargs": {"bonus": 2}}, "rewards": {"functions": [note]}}
    sections |= {
        "data": {"holdout": 2, "max_samples": 4},
        "generation": {"max_completion_length": 2, "max_prompt_length": None},
    }
    assert tiltyard.grpo(config(llama, tmp_path, **sections), ["trainer.max_steps=1"]).duel.n == 2
    assert [seen.count(one) for one in seen[:8]] == [4] * 8 and seen[0][1:] == (f" Reach {seen[0][0]}.", "assistant")
    assert tiny.column(tmp_path, "reward") == [3]


def test_a_reward_that_raises_stops_the_run_before_it_trains(llama, tmp_path):
    sections = {"environment": {"class_path": "worlds:Broken"}, "data": {"provider": [{"target": 1}], "holdout": 0}}
    with pytest.raises(TiltyardError, match="get_reward failed"):
        tiltyard.grpo(config(llama, tmp_path, **sections))
    assert read_log(tmp_path / "metrics.jsonl") == []


def test_tied_groups_are_drawn_again_within_the_budget(llama, tmp_path):
    asked = []

    def some_tie(prompts, completion_ids):
        asked.append(len(prompts) // 4)
        return [
            sum(ids) * (int(prompt.split()[2]) > 1 and not len(asked) > 2)
            for prompt, ids in zip(prompts, completion_ids, strict=True)
        ]

    objective = objective_of(
        tiny.grpo_config(llama, tmp_path) | {"rewards": {"functions": [some_tie]}}, ["grpo.redraws=2"]
    )
    tally = objective.step(0, [0, 1, 2]).tally
    assert (asked, tally["tied"], tally["redrawn"]) == ([3, 2], (2, 3), (2, 1))
    assert all(one.advantage for one in objective.samples) and len({one.row for one in objective.samples}) == 3
    assert not objective.step(1, [0, 1, 2]).batches and asked[2:] == [3, 3, 3]


def test_a_tied_group_gives_way_to_the_very_task_that_was_mixed_before(llama, tmp_path):
    played = []

    def only_the_first_task_is_mixed(environments, **_):
        played.append([one.target for one in environments[::4]])
        return [at % 2 * (one.target == played[0][0]) for at, one in enumerate(environments)]

    sections = {"environment": {"class_path": "worlds:Drawn"}, "rewards": {"functions": [only_the_first_task_is_mixed]}}
    sections |= {"data": {"holdout": 0}, "generation": {"max_completion_length": 1, "max_prompt_length": None}}
    objective = objective_of(config(llama, tmp_path, **sections), [])
    objective.step(0, [0])
    tally = objective.step(1, [1]).tally
    first, second, redrawn = played
    assert redrawn == first != second
    assert (tally["tied"], tally["still_tied"]) == ((1, 1), (0, 1))


def test_mixed_tasks_come_first_then_untried_ones_and_tied_ones_last():
    history = TaskHistory(rows=6, seed=0)
    history.record([Task(0, 0), Task(1, 0), Task(2, 0), Task(5, 0)], tied=[False, False, True, False])
    history.record([Task(0, 0), *[Task(5, 0)] * 3], tied=[False] * 4)
    with pytest.raises(MemoryError), history.undone_on_error():
        history.record([Task(1, 3)], tied=[True])
        raise MemoryError
    restored = TaskHistory(rows=6, seed=0)
    restored.restore(history.state())
    expected = [Task(1, 0), Task(0, 0), Task(3, 7), Task(5, 0), Task(2, 7)]
    assert history.choose(5, step=7, busy={4}) == restored.choose(5, step=7, busy={4}) == expected


def test_a_resumed_run_remembers_which_tasks_were_mixed(llama, tmp_path):
    def odd_prompts_are_mixed(prompts, completion_ids, **_):
        return [sum(ids) * (int(prompt.split()[2]) % 2) for prompt, ids in zip(prompts, completion_ids, strict=True)]

    def train(out):
        sections = tiny.grpo_config(llama, out) | {"rewards": {"functions": [odd_prompts_are_mixed]}}
        return tiltyard.grpo(
            sections, ["trainer.max_steps=6", "trainer.save_steps=3", "grpo.redraws=1", "data.holdout=0"]
        )

    whole = train(tmp_path / "whole")
    shutil.copytree(whole.out, tmp_path / "broken")
    shutil.rmtree(tmp_path / "broken/checkpoints/step-00000006")
    broken = train(tmp_path / "broken")
    torch.testing.assert_close(tiny.weights(broken.out), tiny.weights(whole.out), atol=0, rtol=0)
    assert sum(tiny.column(whole.out, "redrawn")[3:]) > 0
