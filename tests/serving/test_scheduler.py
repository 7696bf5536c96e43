"""Turns change no answer, and a short request ends before a long one that came first. No test here has a thread."""

import json

import pytest
from serving.wire import chat_body

from tiltyard.contestants.resolve import open_contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.sampling import sampler as sampler_module
from tiltyard.engine.sampling.sampler import Sampler, complete
from tiltyard.serving import label_batches, scheduler
from tiltyard.serving.choices import Writer
from tiltyard.serving.label_batches import EncoderBatcher
from tiltyard.serving.pending import PendingRequest
from tiltyard.serving.requests import ApiError, parse_body, read_request
from tiltyard.serving.scheduler import Scheduler

# A random model may stop at any token. Under this schema, it writes until its token limit.
WORDS = {"type": "string", "minLength": 4000}
LONG_FORMAT = {"type": "json_schema", "json_schema": {"name": "words", "schema": WORDS}}


def asking(body):
    return read_request(parse_body(json.dumps(body).encode()), chat="messages" in body)


class Bench:
    """Drives a batcher as the worker does, and notes how each request ends."""

    def __init__(self, model):
        self.side = open_contestant(model, "model", AnswerSettings())
        self.side.load()
        self.arriving = []
        self.ended = []
        self.choices = {}
        self.drawn = 0
        if self.side.kind == "encoder":
            self.batcher = EncoderBatcher(self.side)
        else:
            self.batcher = Scheduler(self.side, self.count, has_arrivals=lambda: bool(self.arriving))

    def count(self):
        self.drawn += 1

    def send(self, name, body):
        def emit(event):
            if isinstance(event, ApiError):
                self.ended.append(f"{name}: {event.status}")
            elif event.last:
                self.ended.append(name)
                self.choices[name, event.choice.index] = event.choice

        ticket = PendingRequest(emit)
        self.arriving.append(self.batcher.prepare(asking(body), ticket))
        return ticket

    def step(self):
        while self.arriving:
            self.batcher.add(self.arriving.pop(0))
        self.batcher.step()

    def finish(self):
        for _ in range(2000):
            if not (self.arriving or self.batcher.unfinished_requests):
                return
            self.step()
        raise AssertionError("some request never ends")

    def unbroken(self, body):
        """The tokens of each choice, from a sampler that is given it whole."""
        requests = [choice.sampler_request for choice in Writer(self.side).begin(asking(body))]
        written = dict(complete(Sampler(self.side.model), requests))
        return [[token.id for token in written[index]] for index in range(len(requests))]


@pytest.fixture
def short_turns(monkeypatch):
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", 24)
    monkeypatch.setattr(scheduler, "FIRST_RESERVATION", 10)
    monkeypatch.setattr(scheduler, "SHORTEST_TURN", 3)


@pytest.fixture
def passes(monkeypatch, without_c_step):
    """The number of tokens in each forward pass."""
    sizes = []
    hidden = LanguageModel.hidden

    def counted(model, ids, *rest):
        sizes.append(len(ids))
        return hidden(model, ids, *rest)

    monkeypatch.setattr(LanguageModel, "hidden", counted)
    return sizes


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "sliding", "hybrid"])
def test_answers_written_in_turns_are_those_written_whole(models, architecture, short_turns, monkeypatch):
    monkeypatch.setitem(sampler_module._ROWS, "cpu", 2)
    bodies = {
        "sampled": chat_body("Say the word. " * 9, max_tokens=30, temperature=1, seed=1, n=3),
        "guided": chat_body(max_tokens=45, temperature=1, seed=2, response_format=LONG_FORMAT),
        "greedy": chat_body("The answer is 3. " * 7, max_tokens=25),
        "short": chat_body(max_tokens=2),
    }
    bench = Bench(models(architecture))
    for name, body in bodies.items():
        bench.send(name, body)
        for _ in range(4):
            bench.step()
    bench.finish()
    for name, body in bodies.items():
        assert [bench.choices[name, index].ids for index in range(body.get("n", 1))] == bench.unbroken(body)


def test_a_full_batch_makes_room_for_a_short_request(llama, monkeypatch):
    monkeypatch.setitem(sampler_module._ROWS, "cpu", 2)
    bench = Bench(llama)
    bench.send("long", chat_body(max_tokens=60, n=3, response_format=LONG_FORMAT))
    bench.step()
    bench.send("short", chat_body())
    bench.finish()
    assert bench.ended == ["short", "long", "long", "long"]


def test_a_high_token_limit_reserves_no_more_room_than_the_usual_one(llama, monkeypatch):
    monkeypatch.setattr(sampler_module, "_rows_that_fit", lambda _, length: max(1, 2000 // length))
    bench = Bench(llama)
    bench.send("long", chat_body(max_tokens=10**9, response_format=LONG_FORMAT))
    bench.send("short", chat_body(max_tokens=4))
    for _ in range(4):
        bench.step()
    assert bench.ended == ["short"]


def test_a_long_prompt_is_read_in_chunks_and_only_once(llama, passes):
    bench = Bench(llama)
    body = chat_body("Say the word yes or no. " * 220, max_tokens=1, n=2)
    passes.clear()
    bench.send("long", body)
    bench.step()
    bench.send("short", chat_body(max_tokens=6))
    bench.finish()
    length = bench.choices["long", 0].prompt_tokens
    assert bench.ended == ["short", "long", "long"]
    assert max(passes) == scheduler.PREFILL_CHUNK < length / 2
    assert sum(passes) < length + 50

    passes.clear()
    bench.send("again", body)
    bench.finish()
    assert sum(passes) <= 2


def test_many_prompts_of_one_request_leave_steps_for_another(llama):
    bench = Bench(llama)
    bench.send("many", {"prompt": [f"{number} " + "Say the word. " * 70 for number in range(8)], "max_tokens": 1})
    bench.send("short", chat_body(max_tokens=6))
    bench.finish()
    assert bench.ended.index("short") <= 2


def test_a_batch_on_the_plain_path_stops_for_an_arrival_and_for_a_client_that_leaves(models):
    bench = Bench(models("hybrid"))
    ticket = bench.send("long", chat_body(max_tokens=400, response_format=LONG_FORMAT))
    bench.batcher.add(bench.arriving.pop())
    bench.send("short", chat_body())
    bench.batcher.step()
    while not bench.ended:
        bench.step()
    assert bench.ended == ["short"]
    assert bench.drawn < 3 * scheduler.SHORTEST_TURN

    before = bench.drawn
    bench.batcher._on_progress = lambda: (bench.count(), setattr(ticket, "cancelled", True))
    bench.finish()
    assert bench.drawn == before + 2


def test_a_failed_batch_fails_only_the_requests_in_it(llama, monkeypatch):
    monkeypatch.setitem(sampler_module._ROWS, "cpu", 1)
    bench = Bench(llama)
    bench.send("running", chat_body())
    bench.send("waiting", chat_body())
    with monkeypatch.context() as broken:
        broken.setattr(Sampler, "step", lambda _: 1 / 0)
        bench.step()
    bench.finish()
    assert bench.ended == ["running: 500", "waiting"]


def test_a_large_request_for_labels_lets_a_small_one_pass_and_keeps_its_order(ticket_encoder, monkeypatch):
    monkeypatch.setattr(label_batches, "BATCH_ROWS", 2)
    texts = ["Say the word 5", "What is the sum 1", "yes or no 7"] * 3
    bench = Bench(ticket_encoder)
    bench.send("large", {"prompt": texts, "n": 2})
    bench.send("refused", chat_body(response_format={"type": "json_schema", "json_schema": {"schema": {"const": 1}}}))
    bench.send("small", chat_body(texts[0] * 2))
    bench.finish()
    assert bench.ended[:2] == ["refused: 400", "small"]
    expected = bench.side.answer(asking({"prompt": texts}).rows, [0] * len(texts))
    confidences = [answer.confidence for answer in expected for _ in range(2)]
    assert [bench.choices["large", index].confidence for index in range(18)] == pytest.approx(confidences, abs=1e-5)


def test_an_enormous_text_is_refused_before_an_encoder_tokenises_it(ticket_encoder):
    bench = Bench(ticket_encoder)
    with pytest.raises(ApiError, match="characters"):
        bench.send("enormous", chat_body("word " * 200_000))
    bench.send("long", chat_body("word " * 5_000))
    bench.finish()
    assert bench.ended == ["long"]
