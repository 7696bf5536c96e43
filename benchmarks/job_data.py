"""The rows of each job of `jobs.py`, read from the public data sets' own files.

    python benchmarks/job_data.py DATA_FOLDER OUT_FOLDER [JOB...]

A job is four JSON Lines files. Defaults are tuned by training on `train` and scoring `validation`. The table's figure
comes from training on `final` and scoring `test`. Where a data set has no validation rows of its own, they are taken
from its training rows, and `final` has them back.
"""

import csv
import gzip
import io
import json
import random
import sys
import tarfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

OUT_OF_SCOPE = "NO_NODES_DETECTED"


class Splits(NamedTuple):
    train: list[dict]
    validation: list[dict]
    final: list[dict]
    test: list[dict]


def read_text(path):
    content = path.read_bytes()
    return (gzip.decompress(content) if path.suffix == ".gz" else content).decode("utf-8-sig")


def read_table(path, **dialect):
    return list(csv.DictReader(io.StringIO(read_text(path), newline=""), **dialect))


def shuffled(items):
    return random.Random(0).sample(list(items), len(items))


def with_own_validation(train, validation, test):
    """Return the splits of a data set that has all three."""
    return Splits(train, validation, train, test)


def split_by_group(groups, validation_share, test_share):
    """Return splits that keep each group's rows together. `groups` maps a group's key to its rows."""
    keys = shuffled(sorted(groups))
    test_end = round(test_share * len(keys))
    validation_end = test_end + round(validation_share * len(keys))

    def rows_of(chosen):
        return shuffled([row for key in chosen for row in groups[key]])

    return Splits(
        train=rows_of(keys[validation_end:]),
        validation=rows_of(keys[test_end:validation_end]),
        final=rows_of(keys[test_end:]),
        test=rows_of(keys[:test_end]),
    )


def banking77(data):
    def rows(name):
        return [{"text": row["text"], "label": row["category"]} for row in read_table(data / f"banking77/{name}.csv")]

    final = shuffled(rows("train"))
    return Splits(final[1000:], final[:1000], final, rows("test"))


def amcd(data):
    def rows(name):
        table = read_table(data / f"amcd/EN-ext_{name}.tsv", delimiter="\t")
        names = {"0": "factual", "1": "counterfactual"}
        return [{"text": row["sentence"], "label": names[row["is_counterfactual"]]} for row in table]

    return with_own_validation(rows("train"), rows("valid"), rows("test"))


def nlupp(data):
    def rows(folds):
        found = [row for fold in folds for row in json.loads(read_text(data / f"nlupp/banking/fold{fold}.json"))]
        return [{"text": row["text"], "labels": row.get("intents", [])} for row in found]

    return Splits(rows(range(4, 20)), rows([2, 3]), rows(range(2, 20)), rows([0, 1]))


def emobank(data):
    table = read_table(data / "emobank/emobank.csv.gz")

    def rows(name):
        return [{"text": row["text"], "score": float(row["V"])} for row in table if row["split"] == name]

    return with_own_validation(rows("train"), rows("dev"), rows("test"))


def nusax(data):
    def rows(name):
        table = read_table(data / f"nusax/indonesian/{name}.csv")
        return [{"text": row["text"], "label": row["label"]} for row in table]

    return with_own_validation(rows("train"), rows("valid"), rows("test"))


def banking77_gpt4(data):
    """Train on 3,000 labels that GPT-4 gave, and score on true ones. The test rows keep GPT-4's answer in `logged`.

    The validation rows are 1,000 other rows of Banking77, with their true labels.
    """
    names = sorted(json.loads(read_text(data / "banking77/categories.json")), key=str.lower)
    table = read_table(data / "banking77_gpt4/test.csv") + read_table(data / "banking77_gpt4/dev.csv")
    rows = [
        {"text": row["text"], "label": names[int(row["label"])], "logged": names[int(row["gpt-label"])]}
        for row in shuffled(table)
    ]
    train = [{"text": row["text"], "label": row["logged"]} for row in rows[:3000]]
    used = {row["text"].strip() for row in rows}
    validation = [row for row in banking77(data).final if row["text"].strip() not in used][:1000]
    return with_own_validation(train, validation, rows[3000:])


def sick(data, task):
    table = read_table(data / "sick/jsick.tsv.gz", delimiter="\t", quoting=csv.QUOTE_NONE)

    def example(row):
        answer = row["entailment_label_En"] if task == "label" else float(row["relatedness_score_En"])
        return {"text": row["sentence_A_En"], "text_pair": row["sentence_B_En"], task: answer}

    def rows(name):
        return [example(row) for row in table if row["data"] == name]

    return with_own_validation(rows("train"), rows("trial"), rows("test"))


def presidio_pii(data):
    by_template = defaultdict(list)
    for row in json.loads(read_text(data / "presidio_pii/synth_dataset_v2.json.gz")):
        spans = [
            {"start": span["start_position"], "end": span["end_position"], "label": span["entity_type"]}
            for span in sorted(row["spans"], key=lambda span: span["start_position"])
        ]
        by_template[row["template_id"]].append(
            {"text": row["full_text"], "spans": spans, "template": row["template_id"]}
        )
    return split_by_group(by_template, validation_share=0.15, test_share=0.25)


def tagged_sentence(lines):
    """Return a row of text and spans from a sentence's lines, each of which holds a token and its BIO tag."""
    text = ""
    spans = []
    for line in lines:
        token, tag = line.split("\t")
        start = len(text) + 1 if text else 0
        text = f"{text} {token}" if text else token
        continues = tag.startswith("I-") and spans and (spans[-1]["end"], spans[-1]["label"]) == (start - 1, tag[2:])
        if continues:
            spans[-1]["end"] = len(text)
        elif tag != "O":
            spans.append({"start": start, "end": len(text), "label": tag[2:]})
    return {"text": text, "spans": spans}


def crossner(data, domain):
    def rows(name):
        sentences = read_text(data / f"crossner/{domain}/{name}.txt").strip().split("\n\n")
        return [tagged_sentence(sentence.strip("\n").split("\n")) for sentence in sentences]

    return with_own_validation(rows("train"), rows("dev"), rows("test"))


def hint3(data):
    """Real queries, of which about half fit no label, with Dialogflow's answers in `logged`.

    No training row is out of scope, so defaults are tuned on another chatbot: `train` and `validation` are
    sofmattress's, and `final` and `test` are curekart's.
    """

    def training_rows(chatbot):
        table = read_table(data / f"hint3/{chatbot}_train.csv")
        return [{"text": row["sentence"], "label": row["label"]} for row in table]

    def queries(chatbot):
        table = read_table(data / f"hint3/preds/dialogflow_{chatbot}.csv")
        return [{"text": row["sentence"], "label": row["label"], "logged": row["predicted_node"]} for row in table]

    return Splits(training_rows("sofmattress"), queries("sofmattress"), training_rows("curekart"), queries("curekart"))


def onestop(data):
    levels = {"ele": "elementary", "int": "intermediate", "adv": "advanced"}
    by_article = defaultdict(list)
    with tarfile.open(data / "onestop/texts.tar.gz") as archive:
        for member in sorted(archive, key=lambda member: member.name):
            article, _, level = Path(member.name).stem.rpartition("-")
            # The intermediate files alone have lost their quotation marks, dashes and accents, so all lose them here.
            text = archive.extractfile(member).read().decode("ascii", errors="ignore").replace("'", "").replace('"', "")
            lines = [" ".join(line.split()) for line in text.splitlines() if line.strip()]
            # Every intermediate file, and no other, begins by naming its level.
            if lines[0] == "Intermediate":
                del lines[0]
            by_article[article].append({"text": "\n".join(lines), "label": levels[level], "article": article})
    return split_by_group(by_article, validation_share=0.15, test_share=0.25)


def disfl_qa(data):
    def rows(name):
        found = json.loads(read_text(data / "disfl_qa" / name)).values()
        return [{"prompt": row["disfluent"], "answer": row["original"]} for row in found]

    return with_own_validation(rows("train.json.gz"), rows("dev.json"), rows("test.json"))


def few_rows(data, job, per_class):
    """Return a job's splits with only `per_class` training rows of each label."""
    splits = job(data)
    by_label = defaultdict(list)
    for row in shuffled(splits.train):
        by_label[row["label"]].append(row)
    train = shuffled([row for rows in by_label.values() for row in rows[:per_class]])
    return with_own_validation(train, splits.validation, splits.test)


READERS = {
    "banking77": banking77,
    "amcd": amcd,
    "nlupp": nlupp,
    "emobank": emobank,
    "nusax": nusax,
    "banking77_gpt4": banking77_gpt4,
    "sick_label": partial(sick, task="label"),
    "sick_score": partial(sick, task="score"),
    "presidio_pii": presidio_pii,
    "crossner_ai": partial(crossner, domain="ai"),
    "crossner_music": partial(crossner, domain="music"),
    "hint3": hint3,
    "onestop": onestop,
    **{
        f"{job.__name__}_{per_class}": partial(few_rows, job=job, per_class=per_class)
        for job in (banking77, amcd, nusax)
        for per_class in (8, 16)
    },
    "disfl_qa": disfl_qa,
}


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def write_job(name, data, folder):
    """Write a job's four files into `folder`, and return their rows."""
    splits = READERS[name](data)
    for split, rows in splits._asdict().items():
        write_rows(folder / f"{split}.jsonl", rows)
    return splits


if __name__ == "__main__":
    data_folder, out_folder, *job_names = sys.argv[1:]
    for job_name in job_names or READERS:
        written = write_job(job_name, Path(data_folder), Path(out_folder) / job_name)
        print(job_name, *(f"{split} {len(rows):,}" for split, rows in written._asdict().items()))
