import numpy as np
import pytest

from tiltyard.arena.duel import run_duel
from tiltyard.arena.statistics.sequential import _log_wealth, compare_so_far
from tiltyard.arena.task import Item, Outcome, Task
from tiltyard.core.storage import read_log


class Coins(Task):
    metric, names = "exact", {"challenger": "new", "king": "old"}

    def __init__(self, challenger, king):
        self.items, self.played = [Item(str(at), str(at)) for at in range(400)], 0
        self.scores = dict(
            zip(self.names, np.random.default_rng(0).random((2, 400)) < [[challenger], [king]], strict=True)
        )

    def identity(self, side):
        return side

    def play(self, side, items):
        self.played += len(items)
        return (Outcome(item.id, float(self.scores[side][int(item.id)])) for item in items)


@pytest.mark.parametrize(
    ("rates", "verdict"), [((0.8, 0.2), "go"), ((0.2, 0.8), "no-go"), ((0.5, 0.5), "inconclusive")]
)
def test_a_clear_duel_stops_and_a_close_one_plays_on(tmp_path, rates, verdict):
    task = Coins(*rates)
    result = run_duel(task, tmp_path, stop_early=True)
    assert (result.verdict, task.played, len(read_log(tmp_path / "items.jsonl"))) == (verdict, 2 * result.n, result.n)
    assert result.n == 400 if verdict == "inconclusive" else result.n < 60
    assert result.interval[0] < rates[0] - rates[1] < result.interval[1]
    assert run_duel(task, tmp_path).n == task.played / 2 == 400


def test_the_bet_is_fair_over_every_pattern_of_signs():
    sizes = np.array([0, 3, 0.1, 1, 0, 40, 2, 2])
    signs = 1 - 2 * (np.arange(256)[:, None] >> np.arange(8) & 1)
    assert np.mean([np.exp(_log_wealth(sizes * pattern)) for pattern in signs]) == pytest.approx(1)


@pytest.mark.parametrize("skewed", [False, True])
def test_interchangeable_models_seldom_get_go_however_often_one_looks(skewed):
    draw, goes = np.random.default_rng(1), 0
    for _ in range(300):
        ours, theirs = draw.lognormal(0, 2, (2, 200)) if skewed else 1.0 * (draw.random((2, 200)) < 0.3)
        best = max(range(4, 201, 4), key=lambda size, gap=ours - theirs: _log_wealth(gap[:size]))
        goes += compare_so_far((ours - theirs)[:best]).verdict == "go"
    assert goes <= 15
