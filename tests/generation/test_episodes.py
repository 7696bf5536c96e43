"""The one driver, and each kind of contestant behind each command."""

import json

import pytest
import tiny
from loopback import serving

import tiltyard
from tiltyard.contestants.contestant import Answer, Contestant
from tiltyard.contestants.resolve import open_contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.data.rows.row import as_prompt
from tiltyard.environments.episodes import Environment, EnvironmentFailed, play

ROWS = [{"prompt": f"say {at}", "answer": f"SAY {at}"} for at in range(8)]


class Counting(Environment):
    """It asks again until it has heard `turns` answers, and fails at the answer numbered `fails`."""

    def __init__(self, turns, fails=None):
        self.turns, self.fails, self.heard, self.opened = turns, fails, 0, 0

    def reset(self, row):
        self.opened += 1
        return row

    def step(self, said):
        self.heard += 1
        if self.heard == self.fails:
            raise EnvironmentFailed("it is down")
        return [{"role": "user", "content": f"Again {self.heard}"}] if self.heard < self.turns else None

    def close(self):
        self.opened -= 1


class Backwards(Contestant):
    """It finishes in reverse order, and says what it was shown."""

    def __init__(self, environments):
        self.environments, self.most_open = environments, 0

    def answer(self, rows, seeds):
        self.most_open = max(self.most_open, sum(one.opened for one in self.environments))
        for at in reversed(range(len(rows))):
            yield Answer(at, f"{rows[at].prompt[0]['content']}:{len(rows[at].prompt)}")


def rows(count):
    return [as_prompt([{"role": "user", "content": str(at)}]) for at in range(count)]


def test_each_episode_keeps_its_own_history_and_few_are_open_at_once():
    environments = [Counting(1 + at % 4, fails=2 if at == 3 else None) for at in range(40)]
    player = Backwards(environments)
    episodes = {one.index: one for one in play(player, rows(40), [(at,) for at in range(40)], environments, 3)}
    for at in range(40):
        turns = 2 if at == 3 else 1 + at % 4
        assert [one.text for one in episodes[at].answers] == [f"{at}:{2 * turn + 1}" for turn in range(turns)]
        assert episodes[at].error == ("it is down" if at == 3 else None)
    assert (player.most_open, {one.opened for one in environments}) == (16, {0})


def test_environments_are_closed_when_the_caller_stops_or_one_of_them_raises():
    environments = [Counting(1 + at) for at in range(5)]
    episodes = play(Backwards(environments), rows(5), [()] * 5, environments)
    next(episodes)
    episodes.close()
    environments[2].step = lambda said: 1 / 0
    with pytest.raises(ZeroDivisionError):
        list(play(Backwards(environments), rows(5), [()] * 5, environments))
    assert {one.opened for one in environments} == {0}


def test_a_models_episode_is_the_same_alone_as_among_others(llama):
    model = open_contestant(llama, "model", AnswerSettings(temperature=1, max_new_tokens=5))

    def played(chosen):
        asked, environments = [rows(3)[at] for at in chosen], [Counting(1 + at) for at in chosen]
        return {chosen[one.index]: one.messages for one in play(model, asked, [(at,) for at in chosen], environments)}

    assert played([0, 1, 2]) == played([0]) | played([1]) | played([2])
    assert len(played([2])[2]) == 5


@pytest.fixture(params=["function", "endpoint"])
def shouter(request, tmp_path):
    """A contestant that repeats all that the user and the system have said, in capitals."""
    source = (
        'def shout(messages):\n    return " ".join(m["content"] for m in messages if m["role"] != "assistant").upper()'
    )
    (tmp_path / "own.py").write_text(source)
    exec(source, scope := {})
    with serving(lambda sent: scope["shout"](sent["messages"])) as server:
        yield f"{tmp_path}/own.py:shout" if request.param == "function" else f"{server.url}#shout"


def test_any_contestant_serves_predict_chat_and_a_duel(shouter, llama, tmp_path):
    out = tiltyard.predict(shouter, ROWS, tmp_path / "answers.json", system="now").out
    assert [row["prediction"] for row in json.loads(out.read_text())] == [f"NOW {row['answer']}" for row in ROWS]
    talk, heard = tiltyard.chat(llama, against=shouter, max_new_tokens=2), []
    talk.ask("one")
    assert talk.ask("two", lambda *piece: heard.append(piece))[1].text == "ONE TWO" and heard[-1] == (1, "ONE TWO")
    result = tiltyard.duel(llama, shouter, ROWS, tmp_path / "duel", metric="exact", max_new_tokens=2)
    assert (result.verdict, result.challenger, result.king) == ("no-go", 0, 1)


@pytest.mark.parametrize("metric", ["loss", "length"])
def test_a_metric_on_tokens_refuses_a_contestant_that_has_none(shouter, llama, tmp_path, metric):
    with pytest.raises(tiltyard.TiltyardError, match=f"gives no {metric}"):
        tiltyard.duel(llama, shouter, tiny.sums(), tmp_path / "duel", metric=metric)
