"""Write a release's stored files: `PYTHONPATH=tests python -m released.write tests/fixtures/stored-vN`.

Run it once, with that release installed. It then removes what no test reads, and makes absolute paths relative.
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from unittest.mock import patch

import chess
import tiny
import trajectories
from agent.test_judge import judge_model
from loopback import material, serving
from released import jobs
from robot import stores

from tiltyard import agent
from tiltyard.chess.data.notation import spell

PLUGINS = """def low_tokens(completion_ids, **_):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


def size(answer, reference):
    return len(answer.encode())


def reads(messages):
    return f"<think>\\nI will look.\\n</think>\\n```bash\\nls part{len(messages)}\\n```"
"""


def game(seed):
    board, random = chess.Board(), Random(seed)
    for _ in range(12):
        board.push(random.choice(list(board.legal_moves)))
    return spell(board.move_stack)


def lenient(request):
    """A checklist is stored only if the reference passes it."""
    if "questions" not in (shown := material(request)):
        return judge_model(request)
    return {"answers": [{"id": one["id"], "explanation": "", "answer": 1} for one in shown["questions"]]}


def write_inputs():
    for seed, name in enumerate(("model", "other")):
        tiny.save_model(Path(name), seed=seed, hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    rows = tiny.sums(24)
    tiny.write_rows(Path("rows.jsonl"), rows)
    tiny.write_rows(
        Path("pairs.jsonl"), [{"prompt": r["prompt"], "chosen": r["answer"], "rejected": "no"} for r in rows]
    )
    Path("games.txt").write_text("".join(f"{game(seed)}\n" for seed in range(10)))
    Path("plugins.py").write_text(PLUGINS)
    Path("profile.yaml").write_text("draw: {phases: {cold: 1}}\n")
    stores.write(Path("train.zarr"), stores.arrays(rows=4))
    with TemporaryDirectory() as traces:
        agent.import_traces(trajectories.write_trajectories(Path(traces) / "made", 24), **jobs.SPACE)


def write_results():
    """Returns what the release made of each job, for later releases to equal."""
    expected = {"pack": jobs.pack().out.name}
    for name, train in jobs.TRAINING.items():
        train(name, 3)
        train("longer", 5)
        expected[name] = tiny.column(Path("longer"), "loss")
        shutil.rmtree("longer")
    expected["recipe"] = [stage.name for stage in jobs.recipe().stages]
    expected |= {"duel": jobs.duel().summary, "chat": jobs.chat(), "agent-duel": jobs.agent_duel().summary}
    with serving(lambda _: {"explanation": "", "winner": "A"}) as server:
        expected |= {"url": server.url, "judge": jobs.judge(server.url).summary}
        server.reply = lenient
        expected["agent-judge"] = jobs.agent_judge(server.url).summary
    jobs.predict("expected.jsonl")
    # Stopped at the last moment, so that only the log of answers is there.
    with patch("tiltyard.generation.predict._file_text", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        jobs.predict()
    return expected


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir()
    os.chdir(folder)
    write_inputs()
    Path("expected.json").write_text(json.dumps(write_results(), indent=1) + "\n")
    for path in [*folder.rglob("report.html"), *folder.rglob(".lock")]:
        path.unlink()
    for path in (path for path in folder.rglob("*.json*") if path.is_file()):
        path.write_bytes(path.read_bytes().replace(f"{folder}/".encode(), b""))
