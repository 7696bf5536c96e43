"""Real jobs at the defaults, each against the best cheap model as king. It prints the table of docs/jobs.md.

    python benchmarks/jobs.py DATA_FOLDER WORK_FOLDER [JOB...] [--minutes N] [--validation] [--whole-sft]

`auto` runs once on each job. One of its candidates is `sft` at its defaults, so that fills the column of `sft` too.
Where the time cut that candidate short, the table says so, and `--whole-sft` trains `sft` to its end instead. Every
finished step is kept in WORK_FOLDER, so the command can be stopped and repeated.
"""

import argparse
import json
import time
from dataclasses import dataclass, field
from pathlib import Path

import job_baselines
from job_data import OUT_OF_SCOPE, READERS, Splits, write_rows

import tiltyard
from tiltyard.core.storage import read_log, read_record
from tiltyard.search.lineup import SMALL_ENCODER

# The king of the long texts reads this many words, which is about what an encoder's one window holds.
WORDS_OF_A_START = 200


@dataclass
class Job:
    title: str
    metric: str
    king: str = "linear"
    """linear, frozen, names, logged, start or prompted."""
    target: float | None = None
    options: dict = field(default_factory=dict)
    test_rows: int | None = None
    """Score only this many of the test rows, where each takes a language model seconds."""


JOBS = {
    "banking77": Job("many labels", "label", target=0.945),
    "amcd": Job("a rare class", "macro-f1", target=0.92),
    "nlupp": Job("several labels", "micro-f1", target=0.92),
    "emobank": Job("a score", "pearson", target=0.75),
    "nusax": Job("another language", "macro-f1", target=0.82),
    "banking77_gpt4": Job("a paid teacher's labels", "label", target=0.85),
    "sick_label": Job("two texts, a label", "label", target=0.85),
    "sick_score": Job("two texts, a score", "pearson", target=0.85),
    "presidio_pii": Job("personal details", "span-f1", "names", target=0.85, options={"group": "template"}),
    "crossner_ai": Job("entities from 100 sentences", "span-f1", "names"),
    "crossner_music": Job("entities from 100 sentences", "span-f1", "names"),
    "hint3": Job("out of scope", "label", "logged", options={"none_label": OUT_OF_SCOPE}),
    **{
        f"{name}_{rows}": Job(f"{rows} rows a class", metric, "frozen")
        for name, metric in (("banking77", "label"), ("amcd", "macro-f1"), ("nusax", "macro-f1"))
        for rows in (8, 16)
    },
    "onestop": Job("long texts", "label", "start", options={"group": "article"}),
    "disfl_qa": Job("rewriting", "exact", "prompted", options={"max_new_tokens": 64}, test_rows=200),
}
METRIC_NAMES = {"label": "accuracy", "pearson": "Pearson's r", "exact": "exact match", "span-f1": "span F1"}


def cached(path, compute):
    """Return the JSON in `path`, which `compute` fills the first time."""
    if not path.exists():
        content = json.dumps(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    return json.loads(path.read_text())


def king_answers(job, splits, embeddings):
    """Return the king's name, and its answers to the test rows. A prompted model answers in the duel itself."""
    if job.king == "prompted":
        return "the prompted model", None
    if job.king == "logged":
        return "Dialogflow", [row["logged"] for row in splits.test]
    if job.king == "names":
        return "a list of names", job_baselines.list_of_names(splits)
    kinds = ["frozen MiniLM"] if job.king == "frozen" else job_baselines.FEATURES
    return job_baselines.best_linear_model(splits, job.metric, embeddings, kinds)


def figures(job, duel):
    """Return what the table shows of a duel. A score is duelled by its error, and shown by its correlation."""
    scores = {"challenger": duel.challenger, "king": duel.king}
    if job.metric == "pearson":
        scores = {side: duel.figures[side]["Pearson's r"] for side in scores}
    return scores | {"verdict": duel.verdict, "items": duel.n}


class JobRun:
    """One job's files in the work folder, and the commands that are run on them."""

    def __init__(self, name, arguments, embeddings):
        self.job = JOBS[name]
        self.folder = arguments.work / ("validation" if arguments.validation else "test") / name
        splits = READERS[name](arguments.data)
        if arguments.validation:
            splits = Splits(splits.train, splits.validation, splits.train, splits.validation)
        splits = splits._replace(test=splits.test[: self.job.test_rows])

        self.king_name, answers = cached(self.folder / "king.json", lambda: king_answers(self.job, splits, embeddings))
        self.test_rows = [{key: value for key, value in row.items() if key != "logged"} for row in splits.test]
        self.options = dict(self.job.options, metric="mae" if self.job.metric == "pearson" else self.job.metric)
        self.train = self.folder / "train.jsonl"
        self.test = self.folder / "test.jsonl"
        write_rows(self.train, splits.final)
        write_rows(self.test, self.with_king(answers) if answers else self.test_rows)
        if answers:
            self.options["king"] = "column:king"

    def with_king(self, answers):
        return [row | {"king": answer} for row, answer in zip(self.test_rows, answers, strict=True)]

    def duel(self, model, name, data=None):
        options = {key: value for key, value in self.options.items() if key != "none_label"}
        return tiltyard.duel(model, data=data or self.test, out=self.folder / name, **options)

    def auto(self, minutes):
        started = time.perf_counter()
        options = self.options | ({"minutes": minutes} if minutes else {})
        result = tiltyard.auto(self.train, self.folder / "auto", eval_data=self.test, **options)
        seconds = time.perf_counter() - started
        return figures(self.job, result.duel) | {"winner": result.winner, "model": result.model, "seconds": seconds}

    def sft_candidate(self, auto):
        """Return the figures of the candidate that is `sft` at its defaults, or None if `auto` skipped it."""
        name = "frozen" if read_record(self.folder / "auto/run.json")["settings"]["frozen"] else "fine-tuned"
        trials = read_record(self.folder / "auto/auto.json")["trials"]
        trial = next((one for one in trials if one["name"] == name and one["ending"] == "finished"), None)
        if trial is None:
            return None
        share = {"share": trial.get("share_of_steps", 1)}
        if auto["winner"] == name:
            return auto | share
        return figures(self.job, self.duel(self.folder / "auto/candidates" / name, "sft-duel")) | share

    def whole_sft(self):
        model = read_record(self.folder / "auto/auto.json").get("starting_model", SMALL_ENCODER)
        result = tiltyard.sft(model, self.train, self.folder / "sft", eval_data=self.test, **self.options)
        return figures(self.job, result.duel) | {"share": 1}

    def against_its_start(self):
        """Return the figures of `auto`'s model against the same model on each text's first words."""
        starts = [{"text": " ".join(row["text"].split()[:WORDS_OF_A_START])} for row in self.test_rows]
        answers = self.folder / "answers-to-starts.jsonl"
        tiltyard.predict(self.folder / "auto", starts, answers, overwrite=True)
        data = self.folder / "test-with-starts.jsonl"
        write_rows(data, self.with_king([row["prediction"] for row in read_log(answers)]))
        return figures(self.job, self.duel(self.folder / "auto", "start-duel", data))


def table_rows(name, arguments, embeddings):
    """Run what is left of a job, and return its rows of the table."""
    run = JobRun(name, arguments, embeddings)
    job = run.job
    auto = cached(run.folder / "auto.json", lambda: run.auto(arguments.minutes))
    sft = cached(run.folder / "candidate.json", lambda: run.sft_candidate(auto))
    if (arguments.whole_sft or (run.folder / "sft.json").exists()) and not (sft and sft["share"] == 1):
        sft = cached(run.folder / "sft.json", run.whole_sft)

    sft_cell = "not run"
    if sft:
        sft_cell = f"{sft['challenger']:.3f}" + (f" ({sft['share']:.0%} of its steps)" if sft["share"] < 1 else "")

    def row(king_name, duel, sft_cell):
        metric = METRIC_NAMES.get(job.metric, job.metric.replace("f1", "F1"))
        about = [job.title, f"{name}, {duel['items']:,}", metric, f"{duel['king']:.3f}, {king_name}", sft_cell]
        result = [f"{duel['challenger']:.3f}", auto["model"], f"{auto['seconds']:.0f}", duel["verdict"]]
        return [*about, *result, f"{job.target or ''}"]

    rows = [row(run.king_name, auto, sft_cell)]
    if job.king == "start":
        start = cached(run.folder / "start.json", run.against_its_start)
        rows.append(row(f"itself on the first {WORDS_OF_A_START} words", start, ""))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"Default: all of {', '.join(JOBS)}.")
    parser.add_argument("--minutes", type=float, help="The budget of auto. Default: its own.")
    parser.add_argument("--validation", action="store_true", help="Score the validation rows, and never the test rows.")
    parser.add_argument("--whole-sft", action="store_true", help="Train sft where auto had no time for all of it.")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.jobs) - JOBS.keys():
        parser.error(f"there is no job {min(unknown)}")

    embeddings = job_baselines.Embeddings(arguments.work / "embeddings")
    rows = [
        ["job", "data, items", "metric", "king", "`sft`", "`auto`", "its model", "seconds", "verdict", "target"],
        ["---", "---", "---", "---", "--:", "--:", "---", "--:", "---", "--:"],
    ]
    for name in arguments.jobs or JOBS:
        rows += table_rows(name, arguments, embeddings)
        table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        (arguments.work / "table.md").write_text(table)
    print(table)


if __name__ == "__main__":
    main()
