import numpy as np
import pytest
import torch
from robot import stores
from scipy import special, stats

from tiltyard.robot.policy.attention import AttentionLayer, Rotary
from tiltyard.robot.policy.network import Targets
from tiltyard.robot.policy.noise import denoise, draw_times
from tiltyard.robot.policy.poses import pose_metrics
from tiltyard.robot.policy.preprocessing import Preprocessor
from tiltyard.robot.policy.scene import subsample
from tiltyard.robot.settings import ModelSettings


@pytest.mark.parametrize(("width", "heads"), [(120, 8), (144, 9), (24, 2)])
def test_attention_depends_on_offsets_alone(width, heads):
    torch.manual_seed(0)
    layer, rotary = AttentionLayer(width, heads, 0, spatial=True), Rotary(width, heads)
    queries, keys, here, there = (
        torch.randn(2, 3, width),
        torch.randn(2, 9, width),
        torch.rand(2, 3, 3),
        torch.rand(2, 9, 3),
    )

    def attended(ours, theirs):
        return layer(queries, rotary(here + ours), layer.key_values(keys, rotary(there + theirs)))

    shift = torch.tensor([0.7, -1.1, 0.4])
    assert torch.allclose(attended(0, 0), attended(shift, shift), atol=1e-4)
    for axis in torch.eye(3):
        assert not torch.allclose(attended(0, 0), attended(0, axis * 0.02), atol=1e-2)
    assert (rotary.rates.sum(-1) > 0).all()  # Every head sees every axis.


@pytest.mark.parametrize("changes", [{}, {"model_type": "denoise2d"}, {"denoise_model": "ddpm", "bimanual": True}])
def test_a_prediction_does_not_depend_on_its_batch(changes):
    network = stores.network(**changes)
    rows = stores.tensors(stores.arrays(rows=3, arms=network.settings.arms))
    sentences, feed = ["go", "a much longer sentence than the other two are", "push it"], Preprocessor(network)
    together = network.sample(feed(rows, sentences), [5, 6, 7])
    for at, seed in enumerate([5, 6, 7]):
        alone = feed({name: array[at : at + 1] for name, array in rows.items()}, sentences[at : at + 1])
        assert torch.allclose(network.sample(alone, [seed])[0], together[at], atol=1e-5)
    assert not torch.allclose(network.sample(feed(rows, sentences[::-1]), [5, 6, 7])[0], together[0], atol=1e-4)


def test_history_is_the_newest_poses_and_is_padded_with_the_oldest():
    rows = stores.tensors(stores.arrays(rows=1))
    for count, wanted in ((1, [2]), (2, [1, 2]), (4, [0, 0, 1, 2])):
        history = Preprocessor(stores.network(num_history=count))(rows, ["go"]).history
        assert torch.equal(history, rows["proprioception"][:, wanted])


def test_the_loss_is_the_weighted_errors_of_valid_steps_and_draws_are_independent():
    network, rows = stores.network(), stores.tensors(stores.arrays(rows=2))
    inputs, valid = Preprocessor(network)(rows, ["go", "stop"]), torch.tensor([[True] * 3, [True, False, False]])
    noise, times = torch.randn(2, 2, 3, 1, 9), torch.tensor([[0.3, 0.7, 0.3], [0.9, 0.1, 0.9]]).expand(2, 2, 3)
    each = [network(inputs, Targets(rows["action"], valid, noise[:, [at]], times[:, [at]])) for at in (0, 1)]
    assert torch.allclose(network(inputs, Targets(rows["action"], valid, noise, times)), sum(each) / 2, atol=1e-4)

    for part in network.head.parameters():
        part.data.zero_()
    rows["action"][..., 3:7] = torch.tensor([0, 0, 0, 1.0])
    found = network(inputs, Targets(rows["action"], valid, noise, times))[1]
    position = rows["action"][1, 0, 0, :3].abs().mean().item() / 0.3
    assert found.tolist() == pytest.approx([30 * position, 10 * 2 / 6, np.log(2)], rel=1e-5)


@pytest.mark.parametrize(
    ("law", "cdf"),
    [
        ("rectified_flow", lambda time: stats.norm.cdf(special.logit(time) / 1.5)),
        ("unit", lambda time: stats.norm.cdf(special.logit(time))),
        ("pi0", lambda time: time**1.5),
        ("flow_uniform", lambda time: time),
    ],
)
def test_training_times_follow_their_law(law, cdf):
    time, kept, added = draw_times(ModelSettings(denoise_model=law), np.random.default_rng(0), 20_000).T
    assert stats.kstest(time, cdf).statistic < 0.015
    assert kept == pytest.approx(1 - time) and added == pytest.approx(time)


@pytest.mark.parametrize("model", ["rectified_flow", "ddpm", "ddim"])
def test_sampling_with_the_exact_denoiser_recovers_a_gaussian(model):
    settings = ModelSettings(denoise_model=model, denoise_timesteps=200)
    weights = {round(time, 6): rest for time, *rest in draw_times(settings, np.random.default_rng(0), 5000)}

    def exact(noisy, time):
        kept, added = (1 - time, time) if model == "rectified_flow" else weights[round(time, 6)]
        return 0.3 + kept * 0.2**2 / ((kept * 0.2) ** 2 + added**2) * (noisy - kept * 0.3)

    found = denoise(exact, (500, 9), [torch.Generator().manual_seed(0)], settings, 200, torch.device("cpu"))
    assert (found.mean().item(), found.std().item()) == pytest.approx((0.3, 0.2), abs=0.015)


def test_subsampling_keeps_the_tokens_far_from_their_neighbours():
    tokens = torch.nn.functional.normalize(torch.randn(2, 40, 16, generator=torch.Generator().manual_seed(0)), dim=-1)
    far = torch.cdist(tokens, tokens).sort().values[..., :8].mean(-1).argsort(descending=True)[:, :8]
    assert torch.equal(subsample(tokens, 5).sort().values, far.sort().values)


def test_metrics_take_a_quaternion_and_its_negative_alike():
    truth = torch.tensor([0, 0, 0, 0, 0.6, 0, 0.8, 1])
    assert pose_metrics(torch.tensor([0.003, 0.004, 0, 0, -0.6, 0, -0.8, 0.6]), truth).tolist() == pytest.approx(
        [0.005, 1, 0, 1, 1]
    )
    assert pose_metrics(torch.tensor([0.03, 0.04, 0, 0, 0.8, 0, 0.6, 0.4]), truth).tolist() == pytest.approx(
        [0.05, 0, 0.4, 0, 0]
    )
