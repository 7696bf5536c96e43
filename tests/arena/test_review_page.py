"""The review's page, in a real browser and against requests that are not its own."""

import http.client
import json
import shutil
import threading
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

import tiltyard
from tiltyard.core.storage import read_log, read_record
from tiltyard.reviewing.differences import marked_answers
from tiltyard.reviewing.page import ReviewServer
from tiltyard.reviewing.session import ReviewSession

MARKUP = "<img src=x onerror=alert(1)>" + "w" * 80


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A duel in which the challenger alone is right on 20 of 100 prompts, each of which ends with its true label."""
    monkeypatch.setattr("tiltyard.report.charts.interval", lambda *_: "")
    labels = ["card", "<b>loan</b>"] * 50
    rows = [{"prompt": f"{MARKUP} {n} {labels[n]}", "new": labels[n], "old": labels[n - (n < 20)]} for n in range(100)]
    return tiltyard.duel("column:new", "column:old", rows, tmp_path).out


@contextmanager
def serving(folder):
    with ReviewServer(ReviewSession(folder), port=0) as server:
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        yield server
        server.act("/stop", {})
        thread.join()


def test_a_person_reaches_a_verdict_by_keyboard_on_a_phone_and_across_a_restart(folder):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(viewport={"width": 360, "height": 740})
        trouble, requested = [], []
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("request", lambda request: requested.append(request.url))

        def press(key, judged):
            page.keyboard.press(key)
            expect(page.locator("#count")).to_have_text(f"{judged} of 20 disagreements judged")

        with serving(folder) as first_server:
            page.goto(first_server.url)
            expect(page.locator("#prompt")).to_contain_text(MARKUP)
            prompt = page.inner_text("#prompt")
            assert page.evaluate("document.documentElement.scrollWidth") == 360
            for key, right in (("e", ["challenger", "king"]), ("n", [])):
                press(key, 1)
                assert read_log(folder / "choices.jsonl")[-1]["choice"]["right"] == right
                press("u", 0)
                assert page.inner_text("#prompt") == prompt
            page.keyboard.type("t" + prompt.split()[-1].upper())
            press("Enter", 1)

        with serving(folder) as server:
            page.goto(server.url)
            expect(page.locator("#count")).to_contain_text("1 of 20")
            keys = []
            while page.is_visible("#question"):
                keys.append(
                    "ab"[page.locator(".answer").all_inner_texts().index(page.inner_text("#prompt").split()[-1])]
                )
                press(keys[-1], 1 + len(keys))
            assert (page.inner_text("#verdict"), set(keys)) == ("go", {"a", "b"})

    result = read_record(folder / "duel.json")["result"]
    # The boldest gambler starts with 0.3, and nearly doubles it each time. The eighth win takes them all past 50.
    assert (result["verdict"], list(result["review"]["choices"].values())) == ("go", ["challenger"] * 8)
    assert not trouble
    assert all(url.startswith((first_server.url, server.url)) for url in requested)


def test_only_the_page_itself_is_answered_and_is_not_told_the_sides(folder):
    with serving(folder) as server:

        def ask(path, body=None, **headers):
            connection = http.client.HTTPConnection(*server.server_address)
            connection.request("POST" if body else "GET", path, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

        own = server.url.removesuffix("/")
        _, state = ask("/state")
        assert (server.server_address[0], "king" in state, "challenger" in state) == ("127.0.0.1", False, False)
        choice = json.dumps({"key": json.loads(state)["question"]["key"], "option": "a"})
        refused = [
            ask("/state", Host="other.example"),
            ask("/state", Origin="http://other.example"),
            ask("/state", **{"Sec-Fetch-Site": "same-site"}),
            ask("/choose", choice),
            ask("/choose", choice, Origin="null"),
            ask("/choose", choice, Origin="http://other.example", Host="other.example"),
        ]
        assert [status for status, _ in refused] == [403] * 6
        assert [ask("/choose", "[1", Origin=own)[0], ask("/../duel.json")[0]] == [400, 404]
        assert not (folder / "choices.jsonl").exists()
        assert [json.loads(ask("/choose", choice, Origin=own)[1])["judged"] for _ in range(2)] == [1, 1]


def test_what_differs_is_marked_in_text_json_and_spans():
    def marked(*texts):
        return [[piece.text for piece in pieces if piece.differs and piece.text] for pieces in marked_answers(*texts)]

    assert marked("", "You are not owed 5.", "You are owed 5.") == [[" not"], []]
    assert marked("", '{"a": 1, "b": -2}', '{"b":2,"a":1}') == [['"b": -2'], ['"b": 2']]
    name = {"start": 0, "end": 3, "label": "name"}
    spans = [json.dumps([name, {"start": 7, "end": end, "label": "city"}]) for end in (10, 15)]
    assert marked("Ann in New York", *spans) == [["New"], ["New York"]]
