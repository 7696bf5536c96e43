"""Endpoints as the sides of a text duel, and as its judge."""

import json

import pytest
import tiny
from loopback import Raw, completion, material, serving
from PIL import Image

import tiltyard
from tiltyard.arena.task import SIDES
from tiltyard.core.storage import read_log

pytest.importorskip("openai")
ROWS = [{"prompt": f"Say {at}.", "answer": str(at)} for at in range(8)]


def contestant(request):
    """`right` says the number, and `half` says it for the even ones."""
    number = int(request["messages"][-1]["content"][4:-1])
    return str(number) if request["model"] == "right" or number % 2 == 0 else "<think>Hm.</think>no idea"


def play(server, out, king="half", **options):
    return tiltyard.duel(f"{server.url}#right", f"{server.url}#{king}", ROWS, out, metric="exact", **options)


@pytest.fixture
def played(tmp_path):
    with serving(contestant) as server:
        return play(server, tmp_path / "duel").out


def test_each_endpoint_gets_its_own_key_and_every_sampling_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("TILTYARD_CHALLENGER_API_KEY", "made-up-key-one")
    monkeypatch.setenv("TILTYARD_KING_API_KEY", "made-up-key-two")
    with serving(contestant) as ours, serving(contestant) as theirs:
        options = {"metric": "exact", "temperature": 0.5, "max_new_tokens": 9, "system": "Be brief."}
        result = tiltyard.duel(f"{ours.url}#right", f"{theirs.url}#half", ROWS, tmp_path, **options)
    assert (result.challenger, result.king, ours.keys, theirs.keys) == (
        1,
        0.5,
        {"made-up-key-one"},
        {"made-up-key-two"},
    )
    first = ours.requests[0]
    assert (first["temperature"], first["top_p"], first["max_tokens"]) == (0.5, 1, 9)
    assert first["messages"][0] == {"role": "system", "content": "Be brief."}
    assert {one["seed"] for one in ours.requests} == {one["seed"] for one in theirs.requests}
    assert not any(b"made-up-key" in file.read_bytes() for file in tmp_path.iterdir())


def test_a_local_model_duels_an_endpoint_as_it_would_the_same_answers(llama, tmp_path):
    options = {"metric": "f1", "max_new_tokens": 4}
    with serving(lambda request: completion("3", "length")) as server:
        result = tiltyard.duel(llama, f"{server.url}#any", ROWS, tmp_path / "mixed", **options)
        with pytest.raises(tiltyard.TiltyardError, match="The king's endpoint gives no loss"):
            tiltyard.duel(llama, f"{server.url}#any", ROWS, tmp_path / "loss", metric="loss")
        with pytest.raises(tiltyard.TiltyardError, match="URL#MODEL"):
            tiltyard.duel(llama, server.url, tiny.sums(), tmp_path / "unnamed", **options)
    assert (result.king, result.flags["king"]) == (1 / 8, {"cut short": 8})


def test_an_outage_stores_no_answer_and_only_the_missing_rows_are_asked_again(tmp_path):
    with serving(lambda request: Raw(503)) as server:
        server.first = [completion("any")] * 5
        with pytest.raises(tiltyard.TiltyardError, match=r"status 503.*Repeat the command"):
            play(server, tmp_path)
        assert len(read_log(tmp_path / "challenger.jsonl")) == 5
        server.reply, server.requests = contestant, []
        assert (play(server, tmp_path).n, len(server.requests)) == (8, 3 + 8)


def fair(request):
    shown = material(request)
    if "answer" in shown:
        return {"explanation": "", "grade": 10 if shown["answer"] == shown["reference"] else 2}
    return {"explanation": "", "winner": "A" if shown["answer_a"] == shown["reference"] else "B"}


def test_pairs_are_judged_in_both_orders_and_paid_for_once(cli, played):
    with serving(fair) as server:
        flags = ["judge", "--run", played, "--base-url", server.url, "--json"]
        plan = json.loads(cli(*flags, "--dry-run")[1])
        assert (plan["calls"], server.requests) == (8, [])
        code, out, _ = cli(*flags)
        assert cli(*flags)[1] == out
        assert json.loads(cli(*flags, "--dry-run")[1])["calls"] == 0
    assert (code, json.loads(out)["challenger"], len(server.requests)) == (2, 0.75, 8)
    assert not any(word in str(server.requests) for word in ("Hm.", "challenger", "king"))


def test_a_judge_samples_its_limit_and_sees_a_slice_that_fell(tmp_path):
    """The file is sorted: the challenger wins the English items, and loses the German ones at the end."""
    sides = {"en": {"new": "yes", "old": "no"}, "de": {"new": "no", "old": "yes"}}
    languages = ["en"] * 80 + ["de"] * 20
    rows = [{"prompt": f"q{at}", "answer": "yes", "lang": lang} | sides[lang] for at, lang in enumerate(languages)]
    tiltyard.duel("column:new", "column:old", rows, tmp_path, metric="answered", by="lang")
    with serving(fair) as server:
        result = tiltyard.judge(tmp_path, base_url=server.url, limit=60)
    assert result.n == 60 and "worse on 1 slice: de" in result.withheld


def test_a_judge_that_prefers_the_first_answer_gives_ties(played):
    with serving(lambda request: {"explanation": "", "winner": "A"}) as server:
        result = tiltyard.judge(played, base_url=server.url)
    assert (result.difference, result.flags["king"]) == (0, {"order changed the verdict": 4})


def test_a_rubric_grades_each_answer_alone(played, tmp_path):
    (rubric := tmp_path / "rubric.txt").write_text("Only the {number} counts.", encoding="utf-16")
    with serving(fair) as server:
        result = tiltyard.judge(played, base_url=server.url, rubric=str(rubric))
    assert (result.challenger, result.king) == (1, pytest.approx(0.6))
    assert "Only the {number} counts." in server.requests[0]["messages"][0]["content"]


def scores(result, name):
    return [row["score"] for side in SIDES for row in read_log(result.out / f"{side}.jsonl") if row["id"] == name]


@pytest.mark.parametrize("fault", [Raw(500), Raw(403, {"error": "flagged by moderation"}), completion("", "length")])
def test_an_ungraded_item_is_the_challengers_loss_and_too_many_give_no_verdict(played, fault):
    def failing(*prompts):
        return lambda request: fault if any(prompt in str(request) for prompt in prompts) else fair(request)

    def fair_or_probed(reply):
        return lambda request: reply(request) if "response_format" in request else "OK"

    with serving(fair_or_probed(failing("Say 1.", "Say 3."))) as server:
        with pytest.raises(tiltyard.TiltyardError, match="failed on 2 of 8 items"):
            tiltyard.judge(played, base_url=server.url, retries=0)
        server.reply = fair_or_probed(failing("Say 1."))
        result = tiltyard.judge(played, base_url=server.url, retries=0)
    assert (result.n, result.challenger, scores(result, "2")) == (8, 5 / 8, [0, 1])
    assert "could not grade 1 item" in result.warnings[0]


def test_a_kings_ungraded_answer_gets_full_marks(played):
    def reply(request):
        return "I cannot say." if "no idea" in str(request) and "Say 1." in str(request) else fair(request)

    with serving(reply) as server:
        result = tiltyard.judge(played, base_url=server.url, mode="rubric")
    assert (scores(result, "2"), scores(result, "4")) == ([1, 1], [1, 0.2])


def test_a_judge_that_goes_down_gives_no_verdict(played):
    with serving(lambda request: Raw(503)) as server, pytest.raises(tiltyard.TiltyardError, match="Every call fails"):
        server.first = [{"explanation": "", "winner": "A"}] * 7
        tiltyard.judge(played, base_url=server.url, retries=0)
    assert (len(list((played / "judge-cache").iterdir())), (played / "judge/duel.json").exists()) == (7, False)


@pytest.mark.parametrize(("mode", "kings"), [("pairwise", 1), ("rubric", 0.2)])
def test_what_the_challenger_could_not_answer_is_its_loss_before_the_judge_too(tmp_path, mode, kings):
    def short(request):
        beyond = (request["model"], request["messages"][-1]["content"]) in [("right", "Say 1."), ("half", "Say 2.")]
        return Raw(400, {"error": "prompt is too long"}) if beyond else contestant(request)

    with serving(short) as sides, serving(fair) as server:
        result = tiltyard.judge(play(sides, tmp_path).out, base_url=server.url, mode=mode)
    assert (scores(result, "2"), scores(result, "3")) == ([0, kings], [None, None])
    assert result.flags == {side: {"prompt too long": 1} for side in SIDES}


@pytest.mark.parametrize(("strict", "verdict"), [(False, "inconclusive"), (True, "go")])
def test_a_judge_gives_no_go_over_a_king_that_was_cut_short(tmp_path, strict, verdict):
    def reply(request):
        return contestant(request) if request["model"] == "right" else completion("Well, it", "length")

    with serving(reply) as server:
        play(server, tmp_path, strict_length=strict)
    with serving(fair) as server:
        assert tiltyard.judge(tmp_path, base_url=server.url).verdict == verdict


@pytest.mark.parametrize("image_column", ["image", None])
def test_a_judge_that_cannot_see_the_images_needs_references(tmp_path, image_column):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "red.png")
    rows = [{"prompt": "Which colour?", "image": str(tmp_path / "red.png"), "new": "red", "old": "blue"}]
    options = {"metric": "answered", "image_column": image_column}
    tiltyard.duel("column:new", "column:old", rows, tmp_path / "bare", **options)
    tiltyard.duel("column:new", "column:old", [rows[0] | {"answer": "red"}], tmp_path / "whole", **options)
    with serving(fair) as server:
        with pytest.raises(tiltyard.TiltyardError, match="each item needs a reference"):
            tiltyard.judge(tmp_path / "bare", base_url=server.url)
        assert server.requests == []
        assert tiltyard.judge(tmp_path / "whole", base_url=server.url).challenger == 1
        tiltyard.duel("column:new", "column:old", rows, tmp_path / "text", metric="answered", image_column="none")
        assert tiltyard.judge(tmp_path / "text", base_url=server.url, dry_run=True).calls
