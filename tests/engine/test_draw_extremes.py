"""However extreme its settings, a draw ends, and the likeliest token is among those that it can give."""

import numpy as np
import pytest
import torch

from tiltyard.engine.sampling.distribution import Sampling, at_temperature, draw

LOGITS = torch.tensor([[1.0, 30.0, -torch.inf, 29.0, -40.0]] * 20)


def drawn(**settings):
    generators = [np.random.default_rng(seed) for seed in range(len(LOGITS))]
    return set(draw(LOGITS, Sampling(1, [], **settings), generators, [[0, 1, 2, 3, 4]] * len(LOGITS)))


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1, "top_p": 0},
        {"temperature": 100, "top_p": 1e-50},
        {"temperature": 1, "min_p": 1},
        {"temperature": 1e-40},
        {"temperature": 5e-324, "top_p": 0.9, "top_k": 2},
        {"temperature": 1e-40, "repetition_penalty": 1e-300},
        {"temperature": 1e-40, "repetition_penalty": 1e300},
    ],
)
def test_settings_that_leave_one_token_leave_the_likeliest(settings):
    assert drawn(**settings) == {1}
    assert not at_temperature(LOGITS, settings["temperature"]).log_softmax(-1).isnan().any()


def test_a_huge_temperature_gives_every_token_that_is_allowed():
    assert drawn(temperature=1e300) == {0, 1, 3, 4}
