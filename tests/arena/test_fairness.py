"""Each of these would give `go` to a challenger that is not better on the items as given."""

import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import tiltyard
from tiltyard.arena.settings import ScoreSettings
from tiltyard.arena.sides import DuelSetup, DuelSide
from tiltyard.arena.text import choose_task
from tiltyard.contestants.contestant import Answer, Contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.storage import read_log, read_record, write_record
from tiltyard.data.rows.row import Row
from tiltyard.methods.rl.config import load_config
from tiltyard.methods.rl.rewards import Rewards
from tiltyard.scoring.resolve import find_scorer

pytestmark = pytest.mark.usefixtures("no_charts")
ROWS = [
    Row(messages=[{"role": "user", "content": str(at)}, {"role": "assistant", "content": str(2 * at)}])
    for at in range(40)
]


class Scripted(Contestant):
    """`script` turns the number that is asked into an answer's text, or into its fields."""

    def __init__(self, script, name):
        self.script, self.name, self.asked = script, name, 0

    def answer(self, rows, seeds):
        for at, row in enumerate(rows):
            self.asked += 1
            said = self.script(int(row.prompt[-1]["content"]))
            yield Answer(at, **said) if isinstance(said, dict) else Answer(at, said)


def play(out, ours, theirs, metric="exact", **options):
    new, old = (DuelSide(Scripted(*side), AnswerSettings()) for side in ((ours, "new"), (theirs, "old")))
    scorer = metric if hasattr(metric, "score") else find_scorer(metric, 8)
    result = choose_task(DuelSetup(ROWS, scorer, ScoreSettings(metric=scorer.name, **options), False), [new], old).run(
        out
    )
    return result, new.contestant.asked + old.contestant.asked


def right(number):
    return str(2 * number)


@pytest.mark.parametrize("nothing", [{"text": None}, {"text": "", "refused": True}, {"text": None, "failure": "500"}])
def test_what_the_challenger_cannot_answer_counts_against_it(tmp_path, nothing):
    result, _ = play(tmp_path, lambda n: right(n) if n < 8 else nothing, lambda n: "no" if n < 8 else right(n))
    assert (result.verdict, result.n, result.challenger, result.king) == ("no-go", 40, 0.2, 0.8)
    assert "could not answer 32 items" in result.summary


@pytest.mark.parametrize("options", [{}, {"tolerance": 0.5}])
@pytest.mark.parametrize("error", [0, 3])
def test_nonsense_is_not_the_best_score_of_a_negative_metric(tmp_path, error, options):
    def nearness(answer, reference):
        return -abs(int(answer) - int(reference)) if answer.isdigit() else None

    result, _ = play(tmp_path, lambda n: "banana", lambda n: str(2 * n + error), nearness, **options)
    assert result.verdict != "go" and result.challenger <= result.king == -error


def test_a_reward_term_that_cannot_read_only_the_challenger_counts_against_it(tmp_path):
    def nearness(completions, answer, **_):
        said = [one[0]["content"] for one in completions]
        return [-abs(int(x) - int(y)) if x.isdigit() else None for x, y in zip(said, answer, strict=True)]

    terms = [
        nearness,
        lambda completions, **_: [1.0] * len(completions),
        lambda completions, **_: [None] * len(completions),
    ]
    total = Rewards(load_config(tiny.grpo_config("m", "o") | {"rewards": {"functions": terms}}), tmp_path).total()
    assert play(tmp_path / "a", lambda n: "banana", lambda n: str(2 * n + 3), total)[0].verdict == "no-go"
    assert play(tmp_path / "b", right, lambda n: str(2 * n + 3), total)[0].difference == 3


@pytest.mark.parametrize(
    ("hindered", "remedy"),
    [
        ({"text": "well", "cut_short": True}, "--max-new-tokens"),
        ({"text": "", "refused": True}, "refused"),
        ({"text": None}, "--max-seq-len"),
    ],
)
def test_a_king_that_is_hindered_on_most_items_withholds_the_go(tmp_path, hindered, remedy):
    result, _ = play(tmp_path, right, lambda n: "no" if n < 12 else hindered)
    assert result.verdict == "inconclusive" and result.interval[0] > 0
    assert "no fair attempt: it was hindered on 28 of 40" in result.summary and remedy in result.summary


def test_a_lead_must_not_rest_on_the_few_items_where_the_king_was_hindered(tmp_path):
    cut = {"text": "well", "cut_short": True}
    assert play(tmp_path / "a", right, lambda n: cut if n < 12 else right(n))[0].withheld
    assert play(tmp_path / "a", right, None, strict_length=True)[0].verdict == "go"
    assert play(tmp_path / "b", right, lambda n: cut if n < 12 else "no")[0].verdict == "go"


def test_answers_are_kept_and_scored_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "graded.py").write_text("from grading_sign import SIGN\ndef size(a, r):\n    return SIGN * len(a)\n")
    found = []
    for sign in ("+1", "-1"):
        (tmp_path / "grading_sign.py").write_text(f"SIGN = {sign}\n")
        result, asked = play(tmp_path / "duel", lambda n: "long", lambda n: "a", "graded.py:size")
        found.append((result.verdict, result.difference, asked))
    assert found == [("go", 3, 80), ("no-go", -3, 0)]
    assert "replaces the verdict" in capsys.readouterr().err


def test_only_failed_calls_are_asked_again(tmp_path):
    play(
        tmp_path,
        lambda n: right(n) if n else {"text": None, "failure": "500"},
        lambda n: {"text": None} if n == 1 else "",
    )
    result, asked = play(tmp_path, right, None)
    assert (asked, result.challenger) == (1, 1)


def test_an_edited_reward_scores_both_sides_of_the_closing_duel_again(llama, tmp_path):
    config = tiny.grpo_config(llama, tmp_path / "run") | {"rewards": {"functions": [f"{tmp_path}/pay.py:pay"]}}
    config["data"] |= {"holdout": 8}
    config["trainer"] |= {"max_steps": 1}
    for bonus in (0, 1):
        source = f"def pay(**given):\n    return [{bonus} + ids[0] / 1000 for ids in given['completion_ids']]\n"
        (tmp_path / "pay.py").write_text(source)
        duel = tiltyard.grpo(config).duel
        assert (int(duel.challenger), int(duel.king)) == (bonus, bonus)


def test_a_tokenizer_that_loses_the_text_does_not_win_on_loss(llama, tmp_path):
    core = Tokenizer(models.WordLevel({"<unk>": 0, "<end>": 1}, "<unk>"))
    blind = PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", eos_token="<end>")
    blind, rows = tiny.save_model(tmp_path / "blind", tokenizer=blind), [{"text": f"Row {at} here"} for at in range(12)]
    assert tiltyard.duel(blind, llama, rows, tmp_path / "a").verdict == "no-go"
    assert tiltyard.duel(blind, blind, rows, tmp_path / "b").difference == 0


@pytest.fixture(scope="module")
def tuned(llama, tmp_path_factory):
    return tiltyard.sft(llama, tiny.sums(40), tmp_path_factory.mktemp("tuned"), lr=1e-2, epochs=4, holdout=0).out


def test_a_king_with_broken_weights_withholds_the_go(tuned, llama, tmp_path):
    king = shutil.copytree(llama, tmp_path / "king")
    unseen = tiny.sums(64)[40:]
    assert tiltyard.duel(tuned, king, unseen, tmp_path / "sound", metric="loss").verdict == "go"
    weights = load_file(king / "model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"][0, 0] = torch.nan
    save_file(weights, king / "model.safetensors")
    for metric in ("loss", "answered"):
        result = tiltyard.duel(tuned, king, unseen, tmp_path / metric, metric=metric, max_new_tokens=8)
        assert result.verdict == "inconclusive" and "NaN or infinity, in model.layers.1.mlp" in result.summary


def test_a_king_keeps_its_own_template_or_the_go_is_withheld(tuned, tmp_path):
    options = {"chat_template": "builtin", "lr": 1e-2, "epochs": 2, "holdout": 12}
    run = tiltyard.sft(tuned, tiny.sums(40), tmp_path / "run", **options)
    held = tmp_path / "run/holdout.jsonl"
    assert run.duel.king == pytest.approx(tiltyard.duel(run.out, tuned, held, tmp_path / "own").king)
    forced = tiltyard.duel(run.out, tuned, held, tmp_path / "forced", metric="loss", chat_template="builtin")
    assert forced.interval[0] > 0 and forced.verdict == "inconclusive" and "not its own" in forced.summary


def variants(count):
    marks = ("What is {} and 2?", "what is {} and 2", "What is {}, and ２?!")  # noqa: RUF001
    return [{"prompt": mark.format(at), "answer": str(at + 2)} for at in range(count) for mark in marks]


def test_near_duplicates_are_one_item_and_stay_on_one_side(llama, tmp_path):
    run = tiltyard.sft(llama, variants(10), tmp_path / "run", holdout=9, max_steps=1, metric="loss")
    assert (run.duel.n, run.duel.warnings) == (3, [])
    asked = [{"system": f"Be {at}", "prompt": f"WHAT is {at % 10} and 2 ...", "answer": "1"} for at in range(30)]
    result = tiltyard.duel(run.out, llama, asked, tmp_path / "duel", system="Add.", metric="loss")
    assert result.n == 3 and "Left out: 7 items that the challenger was trained on." in result.summary


def test_sums_that_differ_in_a_sign_are_different_items(llama, tmp_path):
    rows = [{"prompt": text, "answer": "1"} for text in ("2+3", "2-3", "2*3", "23", "2.3", "-23", "2 3", "?", "!")]
    assert tiltyard.duel(llama, llama, rows, tmp_path, metric="loss").n == 9


def test_a_run_that_the_first_release_split_keeps_its_rows_and_duels_on_the_unseen(llama, tmp_path, capsys):
    rows = variants(4) + tiny.sums(40)[10:]
    tiltyard.sft(llama, rows, tmp_path, holdout=20, max_steps=1)
    record = read_record(tmp_path / "run.json") | {"format_version": 1}
    del record["split"]
    write_record(tmp_path / "run.json", record)
    run = tiltyard.sft(llama, rows, tmp_path, holdout=20, max_steps=2)
    assert "trained on nearly the same prompt" in capsys.readouterr().err
    assert read_record(tmp_path / "run.json")["split"] == "exact"
    assert len(read_log(tmp_path / "holdout.jsonl")) < 20 and not run.duel.warnings
