"""Whatever goes wrong with one request, the model, the fallback or the log, the server says so and goes on."""

import errno
import select
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
import torch
from loopback import Raw, serving
from serving.wire import begin_request, chat, chat_body, exchange, health, strict_loads, wait_for

from tiltyard.core.storage import read_log
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.sampling.sampler import Sampler
from tiltyard.serving import app, fallback, notices, request_log, worker
from tiltyard.serving.choices import Writer

LABEL = "say_yes"
CHAT = "/v1/chat/completions"


def raising(error):
    def fail(*_):
        raise error

    return fail


def test_health_fails_while_the_model_is_stuck_and_not_while_it_is_idle(served, llama, monkeypatch):
    client = served(llama)
    chat(client)
    released = threading.Event()
    step = Sampler.step
    monkeypatch.setattr(Sampler, "step", lambda sampler: released.wait(60) and step(sampler))
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(chat, client)
        wait_for(lambda: health(client)["in_flight"] == 1)
        monkeypatch.setattr(worker, "STUCK_SECONDS", 0)
        wait_for(lambda: health(client)["http"] == 503)
        assert "no progress" in health(client)["reason"]
        assert exchange(client, "POST", CHAT, chat_body())[0] == 503
        released.set()
        assert held.result().usage.completion_tokens == 4
    wait_for(lambda: health(client) == {"status": "ok", "in_flight": 0, "http": 200})


def test_a_dead_worker_fails_health_and_leaves_nobody_waiting(served, llama, monkeypatch):
    client = served(llama)
    monkeypatch.setattr(Sampler, "step", raising(SystemExit()))
    assert [exchange(client, "POST", CHAT, chat_body())[0] for _ in range(2)] == [503, 503]
    assert (health(client)["http"], health(client)["status"]) == (503, "failing")


def test_a_request_that_is_slow_to_prepare_holds_up_no_other(served, llama, monkeypatch):
    client = served(llama)
    reached = threading.Event()
    released = threading.Event()
    begin = Writer.begin

    def slow_if_large(writer, asked):
        if "user" in asked.body:
            reached.set()
            released.wait(60)
        return begin(writer, asked)

    monkeypatch.setattr(Writer, "begin", slow_if_large)
    with ThreadPoolExecutor(12) as pool:
        large = [pool.submit(chat, client, user="x" * 20_000) for _ in range(12)]
        assert reached.wait(60)
        wait_for(lambda: health(client)["in_flight"] == 12)
        assert chat(client).usage.completion_tokens == 4
        assert not any(request.done() for request in large)
        monkeypatch.setattr("tiltyard.serving.pipeline.LARGE_BODY_REST", 0)
        released.set()
        assert [request.result().usage.completion_tokens for request in large] == [4] * 12


def test_every_failure_is_json_in_openais_shape(served, llama, monkeypatch):
    client = served(llama, max_queue=4)

    def error_of(*request):
        status, _, body = exchange(client, *request)
        assert strict_loads(body)["error"].keys() == {"message", "type", "param", "code"}
        return status

    assert error_of("GET", CHAT) == 405
    assert error_of("GET", "/v1/responses/resp_1") == 404
    assert error_of("POST", CHAT, b"", {"Content-Length": str(2**20 + 1)}) == 413
    assert error_of("POST", CHAT, iter([b" " * 2**20, b" "])) == 413  # In chunks, with no length given.
    assert error_of("POST", "/v1/completions", {"prompt": ["a"] * 5}) == 400  # Waiting would never help it.
    logits = LanguageModel.logits
    faults = [
        ("tiltyard.serving.formats.read_request", raising(KeyError("a"))),
        ("tiltyard.serving.choices.Writer.extend", raising(KeyError("b"))),
        ("tiltyard.serving.replies.CompletionReply.whole", raising(KeyError("c"))),
        ("tiltyard.engine.model.LanguageModel.logits", lambda *given: logits(*given) * torch.nan),
    ]
    for target, fault in faults:
        with monkeypatch.context() as broken:
            broken.setattr(target, fault)
            assert error_of("POST", CHAT, chat_body()) == 500
            with pytest.raises(openai.APIError, match="The server failed"):
                list(chat(client, stream=True))
        assert chat(client).usage.completion_tokens == 4


def test_a_stalled_upload_is_given_up(served, llama, monkeypatch):
    monkeypatch.setattr(app, "READ_TIMEOUT_SECONDS", 0.1)
    with begin_request(served(llama).base_url.port, chat_body(), missing=1) as stalled:
        assert stalled.makefile("rb").read().startswith(b"HTTP/1.1 408")


def test_sigterm_ends_a_server_with_a_stuck_model_and_a_stalled_upload(llama):
    program = """
import sys, torch
from tiltyard.cli.main import main
from tiltyard.engine.sampling.sampler import Sampler
from tiltyard.serving import server

def spin(_):
    print("Stuck", file=sys.stderr, flush=True)
    while True:
        torch.ones(64, 64).softmax(-1)

server.GRACE_SECONDS = 0.2
Sampler.step = spin
sys.exit(main(["serve", "--model", sys.argv[1], "--port", "0"]))
"""
    with subprocess.Popen([sys.executable, "-c", program, llama], stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if line.startswith("Serving"))
            port = int(address.rpartition(":")[2].partition("/")[0])
            with begin_request(port, chat_body(), missing=1), begin_request(port, chat_body()) as waiting:
                assert server.stderr.readline() == "Stuck\n"
                server.send_signal(signal.SIGTERM)
                assert server.wait(60) == 143
                assert waiting.recv(12) == b"HTTP/1.1 503"
            assert "Traceback" not in server.stderr.read()
        finally:
            server.kill()


def test_the_fallback_is_tried_again_after_a_pause(served, ticket_encoder, monkeypatch):
    monkeypatch.setenv("TILTYARD_FALLBACK_API_KEY", "sk-fallback-1234")
    now = [1000.0]
    monkeypatch.setattr(fallback, "monotonic", lambda: now[0])
    with serving(lambda _: LABEL) as big:
        client = served(ticket_encoder, fallback=f"{big.url}#big", min_confidence=1)
        big.first = [Raw(401)]
        assert [chat(client).answered_by for _ in range(3)] == ["model"] * 3
        assert len(big.requests) == 1
        assert health(client)["fallback"] == {"paused": True, "answered": 0, "failed": 1, "skipped": 2}
        now[0] += fallback.FIRST_PAUSE_SECONDS
        assert chat(client).answered_by == "fallback"

        big.first = [Raw(400)]  # One request's fault starts no pause.
        assert [chat(client).answered_by for _ in range(2)] == ["model", "fallback"]
        assert health(client)["fallback"] == {"paused": False, "answered": 2, "failed": 2, "skipped": 2}


def test_a_hanging_fallback_delays_only_its_own_requests_and_those_only_so_long(served, ticket_encoder, monkeypatch):
    sure = "Say the word 5"
    confidences = [chat(served(ticket_encoder), text).choices[0].confidence for text in (sure, "?")]
    with socket.create_server(("127.0.0.1", 0), backlog=64) as silent, ExitStack() as stack:
        silent.settimeout(60)
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}/v1#big"
        client = served(ticket_encoder, fallback=endpoint, min_confidence=sum(confidences) / 2, max_queue=45)
        unsure = [stack.enter_context(begin_request(client.base_url.port, chat_body("?"))) for _ in range(45)]
        calls = [stack.enter_context(silent.accept()[0]) for _ in range(fallback.MAX_CALLS)]
        wait_for(lambda: health(client)["in_flight"] == 45)
        assert chat(client, sure).answered_by == "model"
        assert not select.select([silent], [], [], 0)[0]

        for connection in reversed(unsure):
            connection.close()
        wait_for(lambda: health(client)["in_flight"] == 0)
        for call in calls:  # Reading to the end returns only because the server has hung up.
            call.settimeout(60)
            call.makefile("rb").read()

        monkeypatch.setattr(fallback, "TIME_LIMIT_SECONDS", 0.1)
        monkeypatch.setattr(fallback, "FIRST_PAUSE_SECONDS", 30)
        assert chat(client, "?").answered_by == "model"
        assert health(client)["fallback"] == {"paused": True, "answered": 0, "failed": 1, "skipped": 0}


def test_an_answer_of_the_fallback_that_breaks_the_request_is_not_sent(served, llama):
    schema = {"type": "json_schema", "json_schema": {"name": "one", "schema": {"enum": [1, 2]}}}
    tools = [{"type": "function", "function": {"name": "wait"}}]
    with serving(lambda _: "3") as big:
        client = served(llama, fallback=f"{big.url}#big", min_confidence=1)
        assert chat(client, response_format=schema).answered_by == "model"
        assert chat(client, tools=tools, tool_choice="required").answered_by == "model"
        assert chat(client, tools=tools, tool_choice="none", extra_body={"min_p": 0.5}).answered_by == "fallback"
    assert big.requests[-1] == chat_body(model="big", tools=tools, tool_choice="none", min_p=0.5)


def test_a_full_disk_costs_lines_of_the_log_and_no_answer(served, llama, tmp_path, monkeypatch):
    client = served(llama, log=tmp_path / "log.jsonl")
    with monkeypatch.context() as full:
        no_space = raising(OSError(errno.ENOSPC, "No space left on device"))
        full.setattr(request_log, "append_log", no_space)
        full.setattr(notices, "warn", no_space)  # Standard error is often a file on the same disk.
        assert [chat(client, "lost").usage.completion_tokens for _ in range(2)] == [4, 4]
    chat(client, "kept")
    assert [row["request"]["messages"][0]["content"] for row in read_log(tmp_path / "log.jsonl")] == ["kept"]
    assert (health(client)["status"], health(client)["log_failures"]) == ("ok", 2)


def from_page(client, origin, **headers):
    """Return whether a browser would send the request, its status, and whether the page may read the reply."""
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    preflight = exchange(client, "OPTIONS", CHAT, None, {"Origin": origin} | asking)[0]
    status, sent, _ = exchange(client, "POST", CHAT, chat_body(), {"Origin": origin} | headers)
    return preflight == 200, status, sent["Access-Control-Allow-Origin"] in (origin, "*")


def test_a_page_on_localhost_may_call_and_any_other_needs_the_key(served, llama, monkeypatch):
    client = served(llama)
    for origin in ("http://localhost:5173", "https://127.0.0.1", "http://[::1]:3000"):
        assert from_page(client, origin) == (True, 200, True)
    for origin in ("https://elsewhere.example", "http://localhost.elsewhere.example", "null"):
        assert from_page(client, origin) == (False, 403, False)

    monkeypatch.setenv("TILTYARD_SERVE_API_KEY", "a-long-secret")
    client = served(llama)
    assert from_page(client, "https://elsewhere.example") == (True, 401, True)
    assert from_page(client, "https://elsewhere.example", Authorization="Bearer a-long-secret") == (True, 200, True)
