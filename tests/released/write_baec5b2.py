"""Write what commit baec5b2 stores: `PYTHONPATH=tests python -m released.write_baec5b2 tests/fixtures/stored-baec5b2`.

It was run once, with that commit installed, and shows how the files were made. `write.py` did so for the first release.
"""

import json
import os
import shutil
import sys
import threading
from pathlib import Path

import openai
import tiny
from generation.test_labels import encoder, tickets
from loopback import serving
from released import jobs_baec5b2 as jobs
from released.write import game
from robot import recordings

from tiltyard.core import claims
from tiltyard.serving.server import opened
from tiltyard.serving.settings import ServeSettings

PLUGINS = """def low_tokens(completion_ids, **_):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


class Shop:
    def __init__(self, api_key, bonus):
        self.bonus = bonus

    def reset(self, **_):
        return None

    def get_reward(self):
        return self.bonus
"""
SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": [1, 2, 3]}, "gift": {"type": "boolean"}},
    "required": ["size", "gift"],
    "additionalProperties": False,
}


def write_inputs():
    tiny.save_model(Path("model"), hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    encoder(Path("bert"))
    rows = tiny.sums(24)
    pairs = [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "no"} for row in rows]
    marked = [row | {"label": bool(at % 2)} for at, row in enumerate(rows)]
    orders = [{"prompt": f"Order {at}", "answer": {"size": 1 + at % 3, "gift": at % 2 == 0}} for at in range(20)]
    tables = {"rows": rows, "pairs": pairs, "marked": marked, "orders": orders, "tickets": tickets(45)}
    for name, table in tables.items():
        tiny.write_rows(Path(f"{name}.jsonl"), table)
    Path("schema.json").write_text(json.dumps(SCHEMA))
    Path("games.txt").write_text("".join(f"{game(seed)}\n" for seed in range(10)))
    Path("plugins.py").write_text(PLUGINS)
    recordings.write(Path("arm"), recordings.episodes(5), v3=True)


def losses_when_resumed(name, train):
    """Train three steps into `name`, and return the losses of a copy that the release itself took on to five."""
    train(name, 3)
    shutil.copytree(name, "longer")
    train("longer", 5)
    losses = tiny.column(Path("longer"), "loss")
    shutil.rmtree("longer")
    return losses


def write_server_log():
    """Serve the encoder, and return its answers to the requests in the log."""
    settings = ServeSettings.parse({"model": "encoder", "port": 0, "log": "requests.jsonl", "cpu": True})
    with opened(settings) as (server, listener):
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1", api_key="none")
        answers = []
        for row in tickets(3):
            reply = client.chat.completions.create(model="any", messages=[{"role": "user", "content": row["text"]}])
            answers.append([row["text"], reply.choices[0].message.content])
        server.should_exit = True
        thread.join()
    return answers


def paid_teacher(request):
    text = request["messages"][-1]["content"]
    return {"label": next(row["category"] for row in tickets(45) if row["text"] == text)}


def write_results():
    """Return what the release made of each job, for later releases to equal."""
    expected = {"losses": {name: losses_when_resumed(name, train) for name, train in jobs.TRAINING.items()}}
    with serving(paid_teacher) as server:
        expected["url"] = server.url
        expected["losses"]["distill"] = losses_when_resumed("distill", lambda *run: jobs.distill(server.url, *run))
    expected["predictions"] = {}
    for name in jobs.QUESTIONS:
        lines = jobs.predict(name, "scratch/answers.jsonl").out.read_text().splitlines()
        expected["predictions"][name] = [json.loads(line) for line in lines]
        shutil.rmtree("scratch")
    tuned = jobs.tune("tune", minutes=0.02)
    expected["tune"] = {"best": tuned.best, "trials": len(tuned.trials), "loss": tuned.loss}
    # A duel hashes an adapter's config, so the paths in it must have their final form by now.
    jobs.recipe(stages=1)
    make_paths_relative(Path.cwd())
    by_reward = jobs.duel_by_reward()
    expected["rewards"] = [by_reward.challenger, by_reward.king]
    expected["duel"] = jobs.duel_with_environment().challenger
    expected["recipe"] = [stage.name for stage in jobs.recipe().stages]
    expected["actions"] = jobs.act("lerobot")
    expected["served"] = write_server_log()
    return expected


def make_paths_relative(folder):
    """Take this machine's path out of the files, and list each edited file again as one that Tiltyard wrote."""
    for path in list(folder.rglob("*.json*")):
        content = path.read_bytes()
        if os.fsencode(folder) in content:
            path.write_bytes(content.replace(os.fsencode(f"{folder}/"), b""))
            claims.add(path.parent, claims.Claim.of(path, claims.kind_of(path)))


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir()
    os.chdir(folder)
    write_inputs()
    Path("expected.json").write_text(json.dumps(write_results(), indent=1) + "\n")
    for path in [*folder.rglob("report.html"), *folder.rglob(".lock"), *folder.rglob("*.pyc")]:
        path.unlink()
    make_paths_relative(folder)
