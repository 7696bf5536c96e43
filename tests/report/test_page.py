"""The report is read as a person reads it, in headless Chromium. Those tests skip where it is not on PATH."""

import io
import json
import shlex
import shutil

import pytest
import tiny
import torch
from PIL import Image, ImageStat
from playwright.sync_api import sync_playwright

import tiltyard
from tiltyard.arena.duel import run_duel
from tiltyard.arena.task import Item, Outcome, Task
from tiltyard.core.storage import append_log, write_record
from tiltyard.methods.supervised.objective import LanguageModelling
from tiltyard.report.curves import advice

MARKUP = '</pre></article><script>document.title = "ran"</script><img src=x onerror="document.title = 1"> &amp; {{ 7 }}'
# The challenger's and the king's.
SCORES = [(1, 0), (5, 0), (0, 2), (3, 3 + 1e-9), (4, 1), (None, 1), (0, 0.5), (2, 0)]


class Scripted(Task):
    metric = "points"

    def __init__(self, lower_is_better=False, text="", **details):
        self.lower_is_better, self.text, self.details = lower_is_better, text, details
        self.items = [Item(str(at), str(at), f"{text}Question {at}", f"{text}Key") for at in range(len(SCORES))]
        self.names = {"challenger": f"{text}new", "king": "old"}

    def identity(self, side):
        return side

    def play(self, side, items):
        for item, scores in zip(items, SCORES, strict=True):
            output = f"\n{self.text}{self.names[side]} reply {item.id}"
            details = {"picture": self.details.get(side)} if item.id == "1" else {}
            yield Outcome(item.id, scores[side == "king"], output, [self.text] if self.text else [], details)


def fake_run(folder, losses, **fields):
    folder.mkdir(parents=True)
    record = {"kind": "grpo", "settings": {}, "steps": len(losses), "step": len(losses), "verdict": None}
    write_record(folder / "run.json", record | fields)
    rows = [
        {"step": at, "loss": loss, "reward": -loss, "tokens_per_second": 1e5 + at} for at, loss in enumerate(losses, 1)
    ]
    append_log(folder / "metrics.jsonl", *rows)
    return folder


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def read(browser, tmp_path_factory):
    """Opens a copy of a page, away from its folder. It must need no other file and raise no error."""
    page, trouble = browser.new_page(offline=True), []
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)

    def read(path):
        copy = tmp_path_factory.mktemp("mailed") / "report.html"
        page.goto(shutil.copy(path, copy).as_uri())
        return page

    yield read
    page.close()
    assert not trouble


def shown(page):
    return page.locator("article:visible h3").all_inner_texts()


def test_the_verdict_is_a_sentence_and_its_interval_is_drawn_to_the_scale_of_the_margin(read, tmp_path):
    result = run_duel(Scripted(), tmp_path, margin=0.5)
    page = read(tmp_path / "report.html")
    assert f"{page.inner_text('.verdict h2')}: {page.inner_text('.sentence')}".lower() == result.summary.lower()
    boxes = page.locator(".verdict path[clip-path]").evaluate_all(
        "paths => paths.map(path => path.getBBox()).map(box => [box.x, box.x + box.width])"
    )
    (zero, _), (margin, _), ends = boxes[:3]
    assert [0.5 * (end - zero) / (margin - zero) for end in ends] == pytest.approx(result.interval, abs=1e-3)


def test_the_largest_losses_come_first_and_can_be_filtered(read, tmp_path):
    run_duel(Scripted(), tmp_path / "high")
    page = read(tmp_path / "high/report.html")
    assert shown(page) == [
        *("Item 2 loss -2", "Item 6 loss -0.5", "Item 5 loss", "Item 1 win +5"),
        *("Item 4 win +3", "Item 7 win +2", "Item 0 win +1", "Item 3 tie"),
    ]
    assert "lost 3 and won 4; they tied on 1" in page.inner_text("#counts")
    page.select_option("select", "loss")
    assert (shown(page), page.inner_text("output")) == (
        ["Item 2 loss -2", "Item 6 loss -0.5", "Item 5 loss"],
        "3 shown",
    )
    page.fill("input", "OLD REPLY 6")
    page.press("input", "Enter")
    assert shown(page) == ["Item 6 loss -0.5"]
    run_duel(Scripted(lower_is_better=True), tmp_path / "low")
    assert shown(read(tmp_path / "low/report.html"))[:2] == ["Item 1 loss -5", "Item 4 loss -3"]


def test_markup_from_models_data_and_settings_stays_text(read, tmp_path):
    fields = {"dropped": [MARKUP], "samples": [MARKUP], "command": shlex.quote(MARKUP), "settings": {MARKUP: MARKUP}}
    run = fake_run(tmp_path / "<script>$x$", [1], before={f"eval_{MARKUP}": 1}, **fields)
    run_duel(Scripted(text=MARKUP), run / "duel", warnings=[MARKUP])
    page = read(tiltyard.write_report(run))
    assert (page.title(), page.locator("script").count(), page.locator("img").count()) == (
        "<script>$x$ · Tiltyard",
        1,
        0,
    )
    assert page.locator(".king pre").first.text_content() == f"\n{MARKUP}old reply 2"
    assert {page.locator(part).first.text_content() for part in (".dropped li", ".warning")} == {MARKUP}
    assert shlex.split(page.locator(".command").first.text_content()) == [MARKUP]
    overlay = read(tiltyard.write_report(run, fake_run(tmp_path / "other", [2]), out=tmp_path / "both.html"))
    assert overlay.locator("script, img").count() == 0


def test_boards_and_gifs_are_embedded_and_files_outside_the_duel_are_not(read, tmp_path, monkeypatch):
    (duel := tmp_path / "duel").mkdir()
    board = '<svg xmlns="http://www.w3.org/2000/svg" width="48" height="48"><script>console.log(1)</script></svg>'
    (duel / "board.svg").write_text(board)
    Image.new("P", (30, 20)).save(duel / "episode.gif")
    run_duel(Scripted(challenger="board.svg", king="episode.gif"), duel)
    widths = "images => images.map(image => image.naturalWidth)"
    assert read(duel / "report.html").locator("img").evaluate_all(widths) == [48, 30]
    monkeypatch.setattr("tiltyard.report.items._MAX_IMAGE_BYTES", len(board))
    page = read(tiltyard.write_report(duel))
    assert (page.locator("img").count(), "did not fit here (1)" in page.inner_text("#counts")) == (1, True)
    shutil.copy(duel / "episode.gif", tmp_path)
    run_duel(Scripted(challenger="../episode.gif", king="items.jsonl"), duel, overwrite=True)
    assert read(duel / "report.html").locator("img").count() == 0


@pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 1200), ("light", 340)])
def test_the_page_suits_its_window(scheme, width, read, tmp_path):
    run = fake_run(tmp_path / ("long" * 30), [3, 2], settings={"model": "m" * 300}, command="c" * 300)
    run_duel(Scripted(text="w" * 300), run / "duel")
    page = read(tiltyard.write_report(run))
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 600})
    page.click("summary")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    ours, theirs = (page.locator(side).first.bounding_box() for side in (".challenger", ".king"))
    assert (ours["y"] == theirs["y"]) == (width > 800)
    brightness = ImageStat.Stat(Image.open(io.BytesIO(page.screenshot())).convert("L")).median[0]
    ink = page.locator("figure text").first.evaluate("text => getComputedStyle(text).fill")
    assert (brightness < 60, ink) == ((True, "rgb(255, 255, 255)") if scheme == "dark" else (False, "rgb(0, 0, 0)"))


def test_runs_of_one_name_are_overlaid_and_told_apart(read, tmp_path, cli):
    slow = fake_run(tmp_path / "slow/out", [3, 2, 1], settings={"seed": 0, "train": {"lr": 0.1}})
    fast = fake_run(tmp_path / "fast/out", [3, 1, float("nan")], settings={"seed": 0, "train": {"lr": 0.2}})
    code, out, _ = cli("report", slow, fast, "--out", tmp_path / "new/both.html", "--json")
    assert (code, json.loads(out)) == (0, {"report": str(tmp_path / "new/both.html")})
    page = read(tmp_path / "new/both.html")
    assert page.locator("figcaption").all_inner_texts() == ["Loss", "Reward", "Tokens a second"]
    key = page.locator(".legend span").evaluate_all(
        "all => all.map(one => [one.innerText, one.firstChild.style.color])"
    )
    lines = page.locator("figure").first.locator("g[id^=line2d] > path[clip-path]:not([style*=currentColor])")
    drawn = lines.evaluate_all("all => all.map(line => [line.getAttribute('d').split('L').length, line.style.stroke])")
    assert [name for name, _ in key] == ["slow/out", "fast/out"]
    assert drawn[1] == [2, key[1][1]]
    assert drawn[0][1] == key[0][1] != key[1][1]
    assert page.inner_text("#differences").split() == ["slow/out", "fast/out", "train.lr", "0.1", "0.2"]


def test_the_command_on_the_page_repeats_the_run(read, llama, tmp_path, cli):
    data = [*tiny.sums(), {"prompt": "No answer"}]
    words = ["--model", llama, "--data", tiny.write_rows(tmp_path / "it's.jsonl", data), "--out", tmp_path / "run"]
    assert cli("sft", *words, "--max-steps", 2, "--seed", 3, "--system", "Be $brief")[0] == 0
    page, weights = read(tmp_path / "run/report.html"), tiny.weights(tmp_path / "run")
    assert page.inner_text(".dropped").startswith("1 row with nothing to train")
    shutil.rmtree(tmp_path / "run")
    assert cli(*shlex.split(page.inner_text(".command"))[1:])[0] == 0
    torch.testing.assert_close(tiny.weights(tmp_path / "run"), weights, rtol=0, atol=0)

    tiltyard.sft(llama, data, tmp_path / "python", max_steps=2, seed=3, system="Be $brief")
    call = read(tmp_path / "python/report.html").inner_text(".command")
    shutil.rmtree(tmp_path / "python")
    torch.testing.assert_close(tiny.weights(eval(call, {"tiltyard": tiltyard, "data": data}).out), weights)


def test_the_page_follows_training_and_hides_a_verdict_that_it_has_outgrown(llama, tmp_path, monkeypatch):
    page, seen = tmp_path / "report.html", {}
    tiltyard.sft(llama, tiny.sums(), tmp_path, max_steps=1, holdout=8)
    monkeypatch.setattr("tiltyard.training.loop._REPORT_SECONDS", 0)
    monkeypatch.setattr(LanguageModelling, "after_step", lambda _, step: seen.update({step: page.read_text()}))
    tiltyard.sft(llama, tiny.sums(), tmp_path, max_steps=3, holdout=8)
    marks = ("step 2 of 3", "No verdict yet", 'http-equiv="refresh"', 'class="verdict')
    assert [mark in seen[3] for mark in marks] == [True, True, True, False]
    assert [mark in page.read_text() for mark in marks] == [False, False, False, True]


def test_a_large_duel_says_what_the_page_leaves_out(tmp_path, monkeypatch):
    monkeypatch.setattr("tiltyard.report.items._MAX_ITEMS", 3)
    run_duel(Scripted(text="x" * 5000), tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert (page.count("<article"), "shows 3 of the 8 items" in page) == (3, True)
    assert "1,010 characters left out … </em>" + "x" * 1990 + "Question 1</pre>" in page


def test_a_wrong_folder_or_name_gets_one_line(tmp_path, cli):
    run = fake_run(tmp_path / "run", [1])
    for words, reason in [([tmp_path], "neither run.json"), ([run, "--out", run / "run.json"], "ends in .html")]:
        code, _, said = cli("report", *words)
        assert (code, reason in said, len(said.splitlines())) == (1, True, 1)


def test_a_page_opens_with_how_good_the_model_is_and_then_its_mistakes(read, tmp_path):
    answers = ["aaa", "aaa", "aab", "aba", "aba", "abb", "baa"]  # The true label, the challenger's and the king's.
    rows = [
        {"text": f"{MARKUP}{at}", "label": truth, "new": new, "old": old}
        for at, (truth, new, old) in enumerate(answers)
    ]
    run = fake_run(tmp_path / "run", [3, 2, 1], settings={"king": "column:old"})
    tiltyard.duel("column:new", "column:old", rows, run / "duel", metric="label", by="text")
    page = read(tiltyard.write_report(run))
    assert page.inner_text(".headline") == "42.9% right, against 57.1% for the current system."
    titles = page.locator("h2").all_inner_texts()
    assert titles[1] == "Mistakes" and titles.index("Commonest confusions") < titles.index("Training") < titles.index(
        "Items"
    )
    assert "4 of 7 wrong: 2 that the king got right, and 2 that both got wrong" in page.inner_text("#mistakes")
    assert "lost 2 and won 1; both were wrong on 2 and right on 2" in page.inner_text("#counts")
    assert page.locator("#confusions td").all_inner_texts()[:3] == ["a", "b", "3"]
    # Each row has the label, its rows, and the challenger's and then the king's precision, recall and F1.
    worst, best = (row.split() for row in page.locator("#classes tr").all_inner_texts()[2:])
    assert worst[:5] == ["b", "1", "0.0%", "0.0%", "0.0%"]
    assert best == ["a", "6", "75.0%", "50.0%", "60.0%", "80.0%", "66.7%", "72.7%"]
    assert (page.locator("#slices tr").count(), page.locator("script").count(), page.locator("img").count()) == (
        8,
        1,
        0,
    )


@pytest.mark.parametrize(
    ("training", "held_out", "said"),
    [
        (1.0, [3, 2, 1.5, 1.2, 1.1], "undertrained"),
        (0.1, [3, 1, 0.9, 1.1, 1.3], "overfitted"),
        (4.0, [3, 4, 5, 4, 4], "lower --lr"),
        (1.0, [3, 1.2, 1.05, 1.01, 1], None),
        (0.1, [3, 2, 1.5, 1.2, 1.1], None),
    ],
)
def test_the_curves_suggest_what_to_try(training, held_out, said):
    found = advice([{"step": at, "loss": training, "eval_loss": float(loss)} for at, loss in enumerate(held_out)])
    assert said in found if said else found is None
