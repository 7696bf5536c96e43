"""Load OpenAI-compatible servers of a language model on this machine.

    python benchmarks/server.py compare [--rounds 3]
    python benchmarks/server.py speed http://127.0.0.1:8000/v1 [--model NAME]
    python benchmarks/server.py soak http://127.0.0.1:8000/v1 --pid PID [--requests 10000]

`compare` starts `tiltyard serve` and llama.cpp's server, both in 8 bits, and lets them take turns. It needs
llama-server on the PATH. `speed` prints a running server's tokens a second and the median wait for a first token, at 1
and 16 clients. `soak` sends good, malformed and abandoned requests, and prints the server's memory as it goes.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from statistics import median

import openai
import psutil
from cyclopts import App
from transformers import AutoTokenizer

import tiltyard

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a patient teacher. Answer at length, in plain words, and give an example from daily life. " * 4
WORDS = "tides rainbows bread magnets bridges volcanoes sleep money clocks bees glass thunder rust salt maps ice"
app = App(help=__doc__)


def chat(number):
    question = f"Question {number}: explain {WORDS.split()[number % 16]}."
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]


def rates(url, model, tokens, first_question=0):
    """Yield the number of clients, the tokens a second, and the median wait for a first token."""
    client, tokenizer = openai.OpenAI(base_url=url, api_key="none", timeout=3600), AutoTokenizer.from_pretrained(MODEL)

    def ask(number):
        began, first, text = time.perf_counter(), None, ""
        for chunk in client.chat.completions.create(
            model=model, messages=chat(number), max_tokens=tokens, temperature=0, stream=True
        ):
            text += (chunk.choices and chunk.choices[0].delta.content) or ""
            first = first or (text and time.perf_counter() - began)
        return first, len(tokenizer.encode(text))  # Counted here, so that every server is counted alike.

    ask(first_question + 99)
    for clients, numbers in ((1, range(100, 103)), (16, range(32))):
        with ThreadPoolExecutor(clients) as pool:
            began, (waits, counts) = (
                time.perf_counter(),
                zip(*pool.map(ask, [first_question + at for at in numbers]), strict=True),
            )
        yield clients, sum(counts) / (time.perf_counter() - began), median(waits)


@app.command
def speed(url: str, *, model: str = MODEL, tokens: int = 64):
    for clients, rate, wait in rates(url, model, tokens):
        print(f"{clients} clients: {rate:.1f} tokens/s, first token after {wait:.2f} s")


@contextmanager
def started(*command):
    """Start a server on a free port, and yield its address once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}/v1"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command), "--port", str(port)], **quiet) as server:
        try:
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=15)
            client.chat.completions.create(model=MODEL, messages=chat(0), max_tokens=4)
            yield url
        finally:
            server.terminate()


@app.command
def compare(*, rounds: int = 3, tokens: int = 64):
    with ExitStack() as stack:
        export = tiltyard.export(MODEL, stack.enter_context(tempfile.TemporaryDirectory()), gguf_type="Q8_0").out
        peer = ["llama-server", "-m", export / "model-Q8_0.gguf", "-fa", "on", "-t", os.cpu_count(), "-c", 16 * 512]
        commands = {
            "tiltyard": [sys.executable, "-m", "tiltyard", "serve", "--model", MODEL, "--int8", "--cpu"],
            "llama.cpp": [*peer, "-np", 16],
            "llama.cpp with one cache": [*peer, "-np", 16, "-kvu"],
        }
        urls = {name: stack.enter_context(started(*command)) for name, command in commands.items()}
        results = [
            {name: list(rates(url, MODEL, tokens, 200 * at)) for name, url in urls.items()} for at in range(rounds)
        ]

    print("| clients | server | tokens a second | first token, s | Tiltyard's speed-up |\n|--:|---|--:|--:|--:|")
    for index, (clients, *_) in enumerate(results[0]["tiltyard"]):
        for name in urls:
            _, rate, wait = map(median, zip(*(one[name][index] for one in results), strict=True))
            leads = sorted(one["tiltyard"][index][1] / one[name][index][1] for one in results)
            lead = f"{median(leads):.2f}x ({leads[0]:.2f} to {leads[-1]:.2f})"
            print(f"| {clients} | {name} | {rate:.0f} | {wait:.2f} | {lead} |")


@app.command
def soak(url: str, *, pid: int, requests: int = 10_000):
    client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)

    def send(number):
        create, said = client.chat.completions.create, {"model": "any", "messages": chat(number)}
        if number % 10 == 0:
            with suppress(openai.BadRequestError):
                create(**said | {"messages": [{"role": "nobody"}]})
                raise AssertionError("a malformed request was answered")
        elif number % 10 == 1:
            with create(**said, max_tokens=500, stream=True) as stream:
                next(stream)
        else:
            shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [number, "no"]}}}
            create(**said, max_tokens=4, **{"response_format": shape} if number % 10 == 2 else {})

    with ThreadPoolExecutor(16) as pool:
        for start in range(0, requests, requests // 10):
            list(pool.map(send, range(start, start + requests // 10)))
            print(
                f"{start + requests // 10:,} requests: {psutil.Process(pid).memory_info().rss / 1e6:,.0f} MB",
                flush=True,
            )


app()
