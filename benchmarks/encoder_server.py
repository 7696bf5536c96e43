"""Time `serve` for an encoder under 64 clients, beside another commit's server and beside ONNX Runtime.

    python benchmarks/encoder_server.py MODEL ROWS.jsonl [--against baec5b2] [--requests 3000] [--rounds 3]

MODEL is a trained encoder's folder, and ROWS.jsonl has a `text` in each row. If MODEL is an export, its model.onnx is
served too. Each client sends one text at a time on a connection of its own. The servers take turns, and the clients
share their machine, so the table also gives requests for each CPU second of the server alone.
"""

import argparse
import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import psutil

CLIENTS = 64
ROOT = Path(__file__).parents[1]


@contextmanager
def serving(source, model):
    """Yield the process and the port of a server that runs the code in `source`."""
    command = [sys.executable, "-m", "tiltyard", "serve", "--model", str(model), "--port", "0", "--cpu"]
    environment = os.environ | {"PYTHONPATH": str(source)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(found[1] for line in server.stderr if (found := re.search(r":(\d+)/v1", line)))
            yield psutil.Process(server.pid), int(port)
        finally:
            server.terminate()


async def load(port, texts):
    """Send every text. The clients speak HTTP by hand, since a library's would take more time than the server."""
    waiting = iter(texts)

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for text in waiting:
            body = json.dumps({"model": "any", "messages": [{"role": "user", "content": text}]}).encode()
            head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            reply = await reader.readuntil(b"\r\n\r\n")
            content = await reader.readexactly(int(re.search(rb"content-length: (\d+)", reply, re.IGNORECASE)[1]))
            assert reply.startswith(b"HTTP/1.1 200"), content
        writer.close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))


def measure(process, port, texts):
    """Return requests a second, requests a CPU second, and the megabytes that the server holds afterwards."""
    began = time.perf_counter()
    cpu_before = sum(process.cpu_times()[:2])
    asyncio.run(load(port, texts))
    seconds = time.perf_counter() - began
    cpu_seconds = sum(process.cpu_times()[:2]) - cpu_before
    return len(texts) / seconds, len(texts) / cpu_seconds, process.memory_info().rss / 1e6


def source_of(commit, folder):
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit, "src"], check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return Path(folder) / "src"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--against", default="baec5b2", help="a commit, or an empty text for none")
    parser.add_argument("--requests", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    texts = [json.loads(line)["text"] for line in options.rows.read_text().splitlines()]
    texts = list(islice(cycle(texts), options.requests))

    with ExitStack() as stack:
        sides = {"this checkout": (ROOT / "src", options.model)}
        if options.against:
            source = source_of(options.against, stack.enter_context(tempfile.TemporaryDirectory()))
            sides = {options.against: (source, options.model)} | sides
        if (options.model / "model.onnx").exists():
            sides["this checkout, with model.onnx"] = (ROOT / "src", options.model / "model.onnx")
        servers = {name: stack.enter_context(serving(*side)) for name, side in sides.items()}
        for server in servers.values():
            measure(*server, texts[: 2 * CLIENTS])
        rounds = [[measure(*server, texts) for server in servers.values()] for _ in range(options.rounds)]

    print("| server | requests a second | a CPU second | speed-up | MB after each round |\n|---|--:|--:|--:|--:|")
    baseline = median(results[0][0] for results in rounds)
    for name, results in zip(servers, zip(*rounds, strict=True), strict=True):
        rates, cpu_rates, megabytes = zip(*results, strict=True)
        memory = ", ".join(f"{size:,.0f}" for size in megabytes)
        print(
            f"| {name} | {median(rates):,.0f} | {median(cpu_rates):,.0f} | {median(rates) / baseline:.1f}x | {memory} |"
        )


if __name__ == "__main__":
    main()
