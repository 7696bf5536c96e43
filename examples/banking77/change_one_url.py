"""From unlabelled traffic to a served student that keeps proving itself. docs/replace.md walks through it.

    python examples/banking77/change_one_url.py FOLDER_OF_GPT4_LABELS CATEGORIES_JSON [OUT]

The true labels only play the reviewer and check the claims. Nothing is trained on them.
"""

import csv
import random
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

import httpx2
from openai import OpenAI
from paid_model import Message, paid_model, read_messages
from prometheus_client.parser import text_string_to_metric_families

import tiltyard
from tiltyard.arena.result import DuelResult

STUDENT = "sentence-transformers/all-MiniLM-L6-v2"
SERVER = "http://127.0.0.1:8103"
NEW_INTENTS = 10


class Application:
    """Sorts messages with OpenAI's own client. Only its URL is Tiltyard's, and a request that fails ends the script."""

    def __init__(self, intents: list[str], paid_calls: list[str]) -> None:
        self.client = OpenAI(base_url=f"{SERVER}/v1", api_key="the-usual-key", max_retries=0)
        self.prompt = f"Give the intent of the customer's message, as one of: {', '.join(intents)}"
        self.paid_calls = paid_calls
        self.requests = 0

    def sort(self, message: Message) -> str:
        """Return the intent that the server gives."""
        messages = [{"role": "system", "content": self.prompt}, {"role": "user", "content": message.text}]
        self.requests += 1
        return self.client.chat.completions.create(model="gpt-4", messages=messages).choices[0].message.content

    def measure(self, title: str, messages: list[Message], watched: tuple[str, ...] = ()) -> None:
        """Send the messages, and print what that cost and how often it was right. Say when a `watched` figure rises."""
        calls_before = len(self.paid_calls)
        waiting = {name: figure(name) for name in watched}
        answers = []
        for number, message in enumerate(messages, start=1):
            answers.append(self.sort(message))
            for name in [name for name, before in waiting.items() if figure(name) > before]:
                print(f"   {name} rose at request {number}.")
                del waiting[name]
        spared = 1 - (len(self.paid_calls) - calls_before) / len(messages)
        right = fmean(answer == message.truth for answer, message in zip(answers, messages, strict=True))
        paid_right = fmean(message.paid_answer == message.truth for message in messages)
        print(
            f"{title}: of {len(messages):,} requests, {spared:.1%} never reached the paid model. "
            f"{right:.1%} were right, against {paid_right:.1%} for the paid model alone."
        )


def figure(name: str) -> float:
    """Return one of the server's metrics."""
    families = text_string_to_metric_families(httpx2.get(f"{SERVER}/metrics").text)
    return next(family.samples[0].value for family in families if family.name == f"tiltyard_{name}")


def wait_until_serving(name: str) -> None:
    """Return once the status page has this name."""
    while True:
        try:
            if name in httpx2.get(f"{SERVER}/status").text:
                return
        except httpx2.ConnectError:
            pass
        time.sleep(1)


def train(out: Path) -> Path:
    """Run the recipe on the log as it is now, wait until the server has the new king, and return its folder."""
    stage = {"data": str(out / "requests.jsonl"), "tolerance": 0.02, "teacher_price": "30,60"}
    result = tiltyard.run({"out": out / "recipe", "model": STUDENT, "stages": [{"distill": stage}]})
    print("  ", result.stages[-1].summary)
    if not result.passed:
        sys.exit("No threshold was proven.")
    wait_until_serving(Path(result.king).name)
    return Path(result.king)


def review(student: Path, sheet: Path, messages: list[Message], for_threshold: bool) -> DuelResult:
    """Fill in a review's sheet with the true labels, five rows at a time, until no more are needed."""
    truths = {message.text: message.truth for message in messages}
    result = tiltyard.review(student, sheet=sheet, threshold=for_threshold)
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    for start in range(0, len(rows), 5):
        is_finished = not result.review.cascade.awaits_review if for_threshold else result.review.finished
        if is_finished:
            break
        for row in rows[start : start + 5]:
            truth = truths[row["prompt"].rpartition("[user] ")[2]]
            row["choice"] = {row["A"]: "A", row["B"]: "B"}.get(truth, "neither")
        with sheet.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        result = tiltyard.review(student, sheet=sheet, threshold=for_threshold)
    return result


def lower_threshold(student: Path, sheet: Path, messages: list[Message]) -> None:
    """Judge the student's most confident disagreements, and wait until the server has the threshold that they prove."""
    facts = review(student, sheet, messages, for_threshold=True).review
    print(f"   After {len(facts.choices)} choices: {facts.cascade.summary}")
    while figure("min_confidence") != facts.cascade.threshold:
        time.sleep(1)


def main(folder: str, categories: str, out: str = "runs/one-url") -> None:
    """Play the five steps."""
    messages = read_messages(Path(folder), Path(categories))
    draw = random.Random(0)
    draw.shuffle(messages)
    intents = sorted({message.truth for message in messages})
    new_intents = draw.sample(intents, NEW_INTENTS)
    known = [message for message in messages if message.truth not in new_intents]
    new = [message for message in messages if message.truth in new_intents]
    shifted = new[150:] + known[-400:-200]
    last = new[:150] + known[-200:]
    draw.shuffle(shifted)
    draw.shuffle(last)

    run = Path(out).resolve()
    (run / "recipe").mkdir(parents=True)
    with paid_model(messages) as (url, paid_calls):
        flags = ["--model", run / "recipe", "--fallback", url, "--log", run / "requests.jsonl", "--port", "8103"]
        server = subprocess.Popen([sys.executable, "-m", "tiltyard", "serve", *flags])
        try:
            wait_until_serving("No model")
            application = Application(intents, paid_calls)
            application.measure("1. Through the proxy", known[:-900])
            student = train(run)
            lower_threshold(student, run / "threshold.csv", messages)
            application.measure("2. With the student", known[-900:-400])
            verdict = review(student, run / "review.csv", messages, for_threshold=False)
            print(f"3. The review of the student alone. {verdict.summary}")
            application.measure("4. After the shift", shifted, watched=("traffic_changes", "alarms"))
            (run / "status.html").write_text(httpx2.get(f"{SERVER}/status").text, encoding="utf-8")
            lower_threshold(train(run), run / "second-threshold.csv", messages)
            application.measure("5. Trained again", last)
            print(f"None of the {application.requests:,} requests failed.")
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
