import numpy as np
import pytest
import tiny
import torch
from scipy.stats import chisquare
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tiltyard.engine.draw import Sampling, draw
from tiltyard.engine.sampler import sample

PROMPTS = [[5, 6, 7, 8], [5, 6, 7, 8], [5, 6, 9], [40], [5, 6, 7, 8, 9, 10, 11], [90, 91], [17, 3, 17, 3, 80]]
# So many that rows stop at different steps.
STOPS = list(range(100, 125))


def sampled(policy, prompts, seeds, sampling, rows=None):
    return sorted(sample(policy, prompts, seeds, sampling, rows), key=lambda done: done.index)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_greedy_output_equals_generates(models, architecture):
    policy = tiny.make_policy(models(architecture))
    for prompt, done in zip(PROMPTS, sampled(policy, PROMPTS, [0] * 7, Sampling(9, STOPS), rows=3), strict=True):
        ids = torch.tensor([prompt])
        options = {"do_sample": False, "max_new_tokens": 9, "eos_token_id": STOPS, "pad_token_id": 0}
        expected = policy.model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()
        assert (done.ids, done.cut_short) == (expected, expected[-1] not in STOPS)


@pytest.mark.parametrize("architecture", ["llama", "hybrid"])
def test_a_sample_depends_on_its_prompt_and_seed_alone(models, architecture):
    policy, sampling = tiny.make_policy(models(architecture)), Sampling(20, STOPS, temperature=1.0, top_p=0.9)
    together = [done.ids for done in sampled(policy, PROMPTS, range(7), sampling, rows=4)]
    assert together == [sampled(policy, [prompt], [at], sampling)[0].ids for at, prompt in enumerate(PROMPTS)]
    assert together[0] != together[1]
    assert len(set(map(len, together))) > 2


def test_a_shared_prompt_is_read_once(llama):
    policy, read = tiny.make_policy(llama), []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0].numel()))
    sampled(policy, [list(range(5, 55))] * 8, range(8), Sampling(3, [], temperature=1.0))
    assert read == [50, 8, 8]


@pytest.mark.parametrize(
    ("options", "filters"),
    [
        ({}, []),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_p": 0.6}, [TopPLogitsWarper(0.6)]),
        (
            {"top_k": 12, "top_p": 0.8, "min_p": 0.1},
            [TopKLogitsWarper(12), TopPLogitsWarper(0.8), MinPLogitsWarper(0.1)],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_states(options, filters):
    logits, seen = torch.randn(1, 30, generator=torch.Generator().manual_seed(0)), [0, 1, 2]
    stack = LogitsProcessorList([RepetitionPenaltyLogitsProcessor(1.5), TemperatureLogitsWarper(0.8), *filters])
    expected = stack(torch.tensor([seen]), logits.clone())[0].double().softmax(-1).numpy()
    size, sampling = 8000, Sampling(1, [], temperature=0.8, repetition_penalty=1.5, **options)
    tokens = draw(logits.expand(size, -1), sampling, [np.random.default_rng(0)] * size, [seen] * size)
    counts = np.bincount(tokens, minlength=30)
    assert ((counts > 0) == (expected > 0)).all()
    assert chisquare(counts[expected > 0], size * expected[expected > 0]).pvalue > 0.001
