"""The stock clients talk to the server on loopback, and its answers are held to `predict`'s and to transformers'."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import Literal

import openai
import pytest
import tiny
import torch
from generation.test_labels import KINDS, encoder, tickets
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langchain_openai import ChatOpenAI
from loopback import Raw, serving
from models.test_images import drawn, save_viewer
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiltyard
from tiltyard import TiltyardError
from tiltyard.contestants.resolve import open_contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.storage import read_log
from tiltyard.data.images.image_ref import data_url
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.settings import ReadSettings
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.sampling.sampler import Sampler
from tiltyard.recipes.ledger import Ledger
from tiltyard.serving.worker import Worker

SYSTEM = "Say the word yes or no. " * 6


class Pick(BaseModel, extra="forbid"):
    """Pick a size."""

    size: Literal["small", "large"]


def ask(client, text="What is 1 and 1?", **options):
    return client.chat.completions.create(
        model="any", messages=[{"role": "user", "content": text}], **{"max_tokens": 8} | options
    )


def said(client, text="What is 1 and 1?", **options):
    return ask(client, text, **options).choices[0].message.content


def post(client, body, path="/v1/chat/completions", method="POST", **headers):
    connection = HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body), headers)
    reply = connection.getresponse()
    return reply.status, reply.read()


def until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")


def in_flight(client):
    return json.loads(post(client, b"", "/health", "GET")[1])["in_flight"]


@pytest.fixture
def gate(monkeypatch):
    """While it is clear, the sampler waits before each step."""
    (event := threading.Event()).set()
    step = Sampler.step
    monkeypatch.setattr(Sampler, "step", lambda own: event.wait(60) and step(own))
    yield event
    event.set()


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    return tiltyard.sft(encoder(folder / "start"), tickets(60), folder / "run", holdout=0, lr=2e-3, epochs=5).out


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "hybrid"])
def test_requests_that_overlap_get_what_predict_gives(served, models, tmp_path, architecture):
    model, rows = models(architecture), tiny.sums(12)
    expected = read_log(tiltyard.predict(model, rows, tmp_path / "a.jsonl", max_new_tokens=8, system=SYSTEM).out)
    client = served(model, system=SYSTEM)
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda row: said(client, row["prompt"]), rows)) == [row["prediction"] for row in expected]


@pytest.mark.usefixtures("without_c_step")
def test_a_system_prompt_is_computed_once_for_requests_that_come_apart(served, llama, monkeypatch):
    client, sizes, hidden = served(llama, system=SYSTEM), [], LanguageModel.hidden
    monkeypatch.setattr(
        LanguageModel, "hidden", lambda own, ids, *rest: sizes.append(len(ids)) or hidden(own, ids, *rest)
    )
    first, _ = (ask(client, text, max_tokens=1) for text in ("one", "two"))
    assert sizes[0] == first.usage.prompt_tokens > 4 * sizes[1]


def test_a_stream_is_the_whole_answer_in_pieces_and_stops_before_a_stop_string(served, llama):
    client = served(llama)
    whole = ask(client, max_tokens=24)
    text = whole.choices[0].message.content
    stop = next(text[at : at + 2] for at in range(4, len(text)) if "\ufffd" not in text[at : at + 2])
    for options, expected, ending in (
        ({}, text, whole.choices[0].finish_reason),
        ({"stop": ["never", stop]}, text.partition(stop)[0], "stop"),
    ):
        *chunks, counted = ask(client, max_tokens=24, stream=True, stream_options={"include_usage": True}, **options)
        assert (
            "".join(one.choices[0].delta.content for one in chunks)
            == expected
            == said(client, max_tokens=24, **options)
        )
        assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", ending)
        assert options or (counted.usage == whole.usage and len(chunks) > 5)


def test_a_seed_repeats_its_samples_and_n_gives_several(served, llama):
    client = served(llama)
    one, same, other = (ask(client, temperature=1, n=3, seed=seed) for seed in (1, 1, 2))
    texts = [[choice.message.content for choice in reply.choices] for reply in (one, same, other)]
    assert texts[0] == texts[1] and len({*texts[0], *texts[2]}) == 6
    assert one.usage.prompt_tokens == ask(client).usage.prompt_tokens and one.usage.completion_tokens > 8


def test_completions_and_their_logprobs_are_those_of_transformers(served, llama):
    client, tokenizer, network = (
        served(llama),
        AutoTokenizer.from_pretrained(llama),
        AutoModelForCausalLM.from_pretrained(llama),
    )
    reply = client.completions.create(model="any", prompt=["The answer", "Say"], max_tokens=5, logprobs=1)
    for prompt, choice in zip(["The answer", "Say"], reply.choices, strict=True):
        ids = torch.tensor([tokenizer.encode(prompt)])
        made = network.generate(
            ids, max_new_tokens=5, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        assert choice.text == tokenizer.decode(made.sequences[0, ids.shape[1] :])
        assert choice.logprobs.token_logprobs == pytest.approx(
            torch.cat(made.logits).log_softmax(-1).amax(-1).tolist(), abs=1e-4
        )
    first = ask(client, logprobs=True, top_logprobs=3).choices[0].logprobs.content[0]
    assert [one.logprob for one in first.top_logprobs] == sorted(
        (one.logprob for one in first.top_logprobs), reverse=True
    )
    assert (len(first.top_logprobs), first.top_logprobs[0].logprob) == (3, first.logprob)
    assert [one.id for one in client.models.list()] == [llama.name]


def test_the_stock_client_parses_a_schema_and_a_tool_call(served, llama):
    client, messages = served(llama), [{"role": "user", "content": "Which?"}]
    parsed = (
        client.chat.completions.parse(model="any", messages=messages, response_format=Pick).choices[0].message.parsed
    )
    assert parsed.size in ("small", "large")
    options = {"model": "any", "tools": [openai.pydantic_function_tool(Pick)], "tool_choice": "required"}
    (choice,) = client.chat.completions.parse(messages=messages, **options).choices
    with client.chat.completions.stream(messages=messages, **options) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "Pick")
    assert isinstance(call.function.parsed_arguments, Pick) and streamed.function.arguments == call.function.arguments
    history = [*messages, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Done."}]
    assert client.chat.completions.create(model="any", messages=history, max_tokens=2).usage.completion_tokens == 2


def test_langchain_works_unchanged(served, llama):
    client = served(llama, max_new_tokens=64)
    model = ChatOpenAI(model="any", base_url=str(client.base_url), api_key="none", max_retries=0)
    text = said(client, "Hi", max_tokens=64)
    assert model.invoke("Hi").content == "".join(one.content for one in model.stream("Hi")) == text
    assert isinstance(model.with_structured_output(Pick).invoke("Which?"), Pick)
    assert model.bind_tools([Pick], tool_choice="Pick").invoke("Which?").tool_calls[0]["name"] == "Pick"


def test_a_classifier_is_served_the_same_way_and_can_be_a_king(served, classifier, tmp_path):
    client, rows = served(classifier), tickets(6, 900)
    expected = read_log(tiltyard.predict(classifier, rows, tmp_path / "a.jsonl").out)
    for row in expected:
        (choice,) = ask(client, row["text"], logprobs=True, top_logprobs=5).choices
        assert (choice.message.content, choice.confidence) == (
            row["prediction"],
            pytest.approx(row["confidence"], abs=1e-4),
        )
        assert {one.token for one in choice.logprobs.content[0].top_logprobs} == {*KINDS}
    result = tiltyard.duel(classifier, f"{client.base_url}#any", rows, tmp_path / "duel")
    assert result.king == result.challenger == 1


def test_a_classifier_stops_without_a_complaint(classifier, capsys):
    Worker(open_contestant(classifier, "model", AnswerSettings())).close()
    assert "failed" not in capsys.readouterr().err


def test_an_unsure_request_goes_to_the_fallback_and_the_reply_says_so(served, classifier, tmp_path):
    texts = ["Say the word 5", "?"]
    sure = [ask(served(classifier), text).choices[0].confidence for text in texts]
    with serving(lambda _: "say_yes") as big:
        options = {"fallback": f"{big.url}#big", "fallback_system": "Label it.", "min_confidence": sum(sure) / 2}
        client = served(classifier, log=tmp_path / "log.jsonl", **options)
        kept, passed = (ask(client, text) for text in texts)
        assert (kept.answered_by, passed.answered_by, passed.model) == ("model", "fallback", "big")
        assert (
            passed.choices[0].message.content
            == next(ask(client, "?", stream=True)).choices[0].delta.content
            == "say_yes"
        )
        assert [[one["content"] for one in request["messages"]] for request in big.requests] == [["Label it.", "?"]] * 2
        big.reply = lambda _: Raw(500)
        assert ask(client, "?").answered_by == "model"
    rows = read_rows(tmp_path / "log.jsonl", ReadSettings(), ReadReport())
    assert [(row.prompt[0]["content"], row.answer) for row in rows[:2]] == [(texts[0], "say"), ("?", "say_yes")]


def test_a_client_that_leaves_frees_its_place_and_a_full_queue_is_a_429(served, gate, llama):
    client = served(llama, max_queue=1)
    for stream in (False, True):
        gate.clear()
        body = json.dumps({"messages": [{"role": "user", "content": "a"}], "max_tokens": 1900, "stream": stream})
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as leaving:
            leaving.sendall(
                f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            until(lambda: in_flight(client) == 1)
            with pytest.raises(openai.RateLimitError):
                ask(client)
            if stream:
                gate.set()
                assert leaving.recv(12) == b"HTTP/1.1 200"
                gate.clear()
        until(lambda: in_flight(client) == 0)
        gate.set()
        assert ask(client).usage.completion_tokens == 8


def test_a_coronation_fails_no_request(served, tmp_path):
    for seed, name in enumerate(("old", "new")):
        tiny.save_model(tmp_path / "stages" / name, seed=seed)
    Ledger(["stages/old"]).record(tmp_path, {"event": "duel"})
    client, heard = served(tmp_path), []

    def keep_asking():
        until(lambda: heard.append(ask(client)) or heard[-1].model == "new")

    with ThreadPoolExecutor(3) as pool:
        asking = [pool.submit(keep_asking) for _ in range(3)]
        until(lambda: heard)
        Ledger(["stages/old", "stages/new"]).record(tmp_path, {"event": "duel"})
        [one.result() for one in asking]
    expected = {(name, said(served(tmp_path / "stages" / name))) for name in ("old", "new")}
    assert {(one.model, one.choices[0].message.content) for one in heard} == expected


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{oops", 400, "not valid JSON"),
        (b"[" * 100_000, 400, "not valid JSON"),
        ({"messages": []}, 400, "at least one message"),
        ({"messages": [{"role": "user", "content": "a " * 3000}]}, 400, "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "half of a character"),
        ({"n": 17}, 400, "less than or equal to 16"),
        ({"logit_bias": {"1": 2}}, 400, "not supported"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": "config.json"}}}, 400, "with a schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": ["a" * 70_000]}}}},
            400,
            "65,536",
        ),
        ({"tool_choice": "required"}, 400, "names no tool"),
    ],
    ids=range(10),
)
def test_a_bad_request_gets_an_error_in_openais_shape(served, llama, body, status, words):
    body = body if isinstance(body, bytes) else {"messages": [{"role": "user", "content": "a"}]} | body
    code, reply = post(served(llama), body)
    assert (
        code == status
        and words in reply.decode()
        and json.loads(reply)["error"].keys() == {"message", "type", "param", "code"}
    )


def test_any_body_gets_an_answer_or_a_4xx(served, llama):
    client = served(llama, max_new_tokens=2)
    keys = "role content type function name parameters json_schema schema tool_calls arguments properties"
    leaves = st.sampled_from([None, True, 0, 2, -1, 1e-30, 2**70, "", "user", "object", "json_schema", "required"])
    values = st.recursive(
        leaves,
        lambda x: st.lists(x, max_size=2) | st.dictionaries(st.sampled_from(keys.split()), x, max_size=3),
        max_leaves=5,
    )
    fields = (
        "messages prompt tools tool_choice response_format stop seed temperature top_p top_k n logprobs stream_options"
    )

    @settings(max_examples=200, suppress_health_check=list(HealthCheck))
    @given(st.dictionaries(st.sampled_from(fields.split()), values, max_size=2), st.sampled_from(["chat/", ""]))
    def attempt(body, kind):
        status, reply = post(
            client, {"messages": [{"role": "user", "content": "a"}], "prompt": "a"} | body, f"/v1/{kind}completions"
        )
        assert (status, next(key for key in ("error", "choices") if key in json.loads(reply))) in (
            (200, "choices"),
            (400, "error"),
        )

    attempt()
    assert (
        post(client, b"", **{"Content-Length": str(2**20 + 1)})[0] == 413 and post(client, b"", "/v1/other")[0] == 404
    )


def test_a_key_is_required_beyond_loopback_and_checked_wherever_it_is_set(served, llama, monkeypatch, tmp_path):
    with pytest.raises(TiltyardError, match="TILTYARD_SERVE_API_KEY, or pass --allow-anyone"):
        tiltyard.serve(tmp_path / "never-loaded", host="0.0.0.0", port=0)
    assert post(served(llama), b"{}", Origin="https://elsewhere.example")[0] == 403
    monkeypatch.setenv("TILTYARD_SERVE_API_KEY", "a-long-secret")
    with pytest.raises(openai.AuthenticationError):
        ask(served(llama, "another"))
    assert said(served(llama, "a-long-secret", log=tmp_path / "log.jsonl"))
    assert "secret" not in (tmp_path / "log.jsonl").read_text()
    (tmp_path / "mine.jsonl").write_text("Mine.")
    with pytest.raises(TiltyardError, match="no record of writing"):
        served(llama, log=tmp_path / "mine.jsonl")


@pytest.mark.parametrize(("ending", "kept"), [(b'{"request": {"mess', 1), (b"", 1), (None, 2)])
def test_a_log_that_a_crash_cut_short_stays_ordinary_data(served, llama, tmp_path, ending, kept):
    said(served(llama, log=(log := tmp_path / "log.jsonl")))
    log.write_bytes(log.read_bytes() + (log.read_bytes()[:-1] if ending is None else ending))
    said(served(llama, log=log))
    assert len([json.loads(line) for line in log.read_text().splitlines()]) == kept + 1


def test_sigterm_finishes_what_is_in_flight(llama):
    words = [sys.executable, "-m", "tiltyard", "serve", "--model", llama, "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
            stream = ask(openai.OpenAI(base_url=url, api_key="none"), max_tokens=600, stream=True)
            next(stream)
            server.send_signal(signal.SIGTERM)
            assert list(stream)[-1].choices[0].finish_reason and server.wait(60) == 143
            assert "Traceback" not in server.stderr.read()
        finally:
            server.kill()


def test_an_image_is_served_as_predict_reads_it_and_no_path_or_url_is_opened(served, tmp_path):
    viewer, image = save_viewer("idefics3", tmp_path / "viewer"), drawn(0, (700, 700))
    image.save(path := tmp_path / "a.png", compress_level=0)
    row = {"image": path, "prompt": "What colour?", "answer": "red"}
    tiltyard.predict(viewer, [row], tmp_path / "said.jsonl", max_new_tokens=5)
    client = served(viewer, max_new_tokens=5)

    def ask(url):
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": row["prompt"]}]
        return client.chat.completions.create(model="any", messages=[{"role": "user", "content": parts}])

    said = ask(data_url(path.read_bytes(), "png")).choices[0].message.content
    assert said == read_log(tmp_path / "said.jsonl")[0]["prediction"]
    for url in (str(path), path.as_uri(), f"{client.base_url}models"):
        with pytest.raises(openai.BadRequestError, match="not opened by this server"):
            ask(url)
    tiltyard.predict(f"{client.base_url}#any", [row], tmp_path / "far.jsonl", max_new_tokens=5, image_column="image")
    assert read_log(tmp_path / "far.jsonl")[0]["prediction"] == said
