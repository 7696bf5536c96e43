"""Error rates of a cascade's threshold and of its audit, by simulation, and the time that the proxy adds.

python benchmarks/cascade.py threshold audit change proxy
"""

import json
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path
from statistics import fmean, median

import numpy as np

from tiltyard.arena.statistics.audit import DisagreementTest, ShareWatch
from tiltyard.arena.statistics.threshold import lowest_threshold

TOLERANCE = 0.02
AUDIT_RATE = 0.05


def threshold(runs: int = 200, items: int = 1000) -> None:
    """A calibrated student has uniform confidences. Its loss at a threshold t is then (1 - t)^2 / 2."""
    random = np.random.default_rng(0)
    losses = []
    for _ in range(runs):
        confidences = random.random(items)
        wrong = random.random(items) > confidences
        proven = lowest_threshold(confidences, -1.0 * wrong, TOLERANCE)
        losses.append(0 if proven is None else (1 - proven) ** 2 / 2)
    broken = fmean(loss > TOLERANCE for loss in losses)
    print(f"The tolerance was broken in {broken:.1%} of {runs} runs. The median loss was {median(losses):.4f}.")


def requests_until_alarm(loss: float, most: int, random: np.random.Generator) -> tuple[int | None, float]:
    """Return the request that raised the alarm, if any did, and the mean audit rate until then."""
    test = DisagreementTest(TOLERANCE, AUDIT_RATE)
    total_rate = 0.0
    for number, draw in enumerate(random.random(most).tolist(), start=1):
        rate = test.rate
        total_rate += rate
        if test.add(rate, disagreed=draw < loss * rate):
            return number, total_rate / number
    return None, total_rate / most


def audit(runs: int = 200, requests: int = 100_000) -> None:
    """`loss` is the share of all requests on which the student answers, and differs from its teacher."""
    random = np.random.default_rng(0)
    for loss in (0.01, 0.02, 0.04, 0.1, 0.2):
        alarms, rates = zip(*(requests_until_alarm(loss, requests, random) for _ in range(runs)), strict=True)
        raised = [alarm for alarm in alarms if alarm]
        print(
            f"loss {loss}: an alarm in {len(raised) / runs:.1%} of runs, within 500 requests in "
            f"{sum(alarm <= 500 for alarm in raised) / runs:.1%}, at a median of {median(raised or [0]):,.0f}. "
            f"Audited: {fmean(rates):.1%}."
        )


def change(runs: int = 200, requests: int = 100_000, share: float = 0.8) -> None:
    """Count false notices of changed traffic, while the student answers the same `share` of requests throughout."""
    random = np.random.default_rng(0)
    notices = sum(any(map(ShareWatch().add, (random.random(requests) < share).tolist())) for _ in range(runs))
    print(f"At a steady share of {share:.0%}, a change was reported in {notices / runs:.1%} of {runs} runs.")


def median_milliseconds(port: int, requests: int = 500) -> float:
    """Return the median time of a chat request."""
    body = json.dumps({"model": "any", "messages": [{"role": "user", "content": "Hello"}]}).encode()
    connection = HTTPConnection("127.0.0.1", port)
    times = []
    for _ in range(requests):
        began = time.perf_counter()
        connection.request("POST", "/v1/chat/completions", body)
        connection.getresponse().read()
        times.append(1000 * (time.perf_counter() - began))
    return median(times)


def proxy() -> None:
    """Time a local endpoint alone, and behind the proxy with its log."""
    sys.path.append(str(Path(__file__).parents[1] / "examples/banking77"))
    from paid_model import Message, paid_model

    with paid_model([Message("Hello", "greeting", "greeting")]) as (url, _), tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "tiltyard",
            "serve",
            "--fallback",
            url,
            "--log",
            f"{folder}/log",
            "--port",
            "0",
        ]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                address = next(line for line in server.stderr if line.startswith("Serving"))
                ports = [int(text.rpartition(":")[2].partition("/")[0]) for text in (url, address)]
                direct, proxied = map(median_milliseconds, ports)
            finally:
                server.terminate()
    print(f"A request takes {direct:.2f} ms alone, and {proxied:.2f} ms through the proxy.")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        {"threshold": threshold, "audit": audit, "change": change, "proxy": proxy}[name]()
