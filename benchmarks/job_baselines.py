"""The cheap models that Tiltyard must beat in `jobs.py`. They use scikit-learn and transformers, and none of Tiltyard.

Labels and tags get a class-balanced linear SVM, and scores ridge regression. Each is fitted on TF-IDF of word and
character n-grams, on frozen all-MiniLM-L6-v2, and on both. Spans get a list of the names in the training rows.
"""

import json
import re
from collections import Counter, defaultdict
from functools import cache

import numpy as np
import torch
from scipy import sparse
from scipy.stats import pearsonr
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.metrics import accuracy_score, f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_union
from sklearn.preprocessing import MultiLabelBinarizer, normalize
from sklearn.svm import LinearSVC
from transformers import AutoModel, AutoTokenizer

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FEATURES = ("n-grams", "frozen MiniLM", "n-grams and MiniLM")


@cache
def load_encoder():
    return AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER).eval()


class Embeddings:
    """The encoder's mean-pooled vector of each text. Jobs share texts, so the vectors are kept in one folder."""

    def __init__(self, folder):
        self.folder = folder
        self.vectors = {}
        for path in folder.glob("*.json"):
            self.vectors.update(zip(json.loads(path.read_text()), np.load(path.with_suffix(".npy")), strict=True))

    def __call__(self, texts):
        if missing := sorted(set(texts) - self.vectors.keys(), key=len):
            vectors = np.concatenate([embed(missing[start : start + 32]) for start in range(0, len(missing), 32)])
            self.folder.mkdir(parents=True, exist_ok=True)
            path = self.folder / f"{len(self.vectors)}.json"
            np.save(path.with_suffix(".npy"), vectors)
            path.write_text(json.dumps(missing))
            self.vectors.update(zip(missing, vectors, strict=True))
        return np.stack([self.vectors[text] for text in texts])


@torch.no_grad()
def embed(texts):
    tokenizer, encoder = load_encoder()
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    states = encoder(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
    return normalize(states.sum(dim=1).numpy())


def feature_matrices(train, others, embeddings):
    """Return each kind of features for the training rows followed by the others."""
    columns = [name for name in ("text", "text_pair") if name in train[0]]
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    letters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    tf_idf = make_union(words, letters).fit([row[name] for row in train for name in columns])

    def matrix(vectorise):
        first, *rest = (sparse.csr_matrix(vectorise([row[name] for row in train + others])) for name in columns)
        if not rest:
            return first
        product = first.multiply(rest[0])
        return sparse.hstack([product, abs(first - rest[0]), product.sum(axis=1)], format="csr")

    ngrams = matrix(tf_idf.transform)
    frozen = matrix(embeddings)
    return dict(zip(FEATURES, (ngrams, frozen, sparse.hstack([ngrams, frozen], format="csr")), strict=True))


def fit_and_predict(train, features):
    """Return the answers to the rows of `features` that follow the training rows."""
    seen = features[: len(train)]
    unseen = features[len(train) :]
    svm = LinearSVC(class_weight="balanced", dual=True, tol=0.01, random_state=0)
    if "score" in train[0]:
        return Ridge().fit(seen, [row["score"] for row in train]).predict(unseen).tolist()
    if "labels" in train[0]:
        tags = MultiLabelBinarizer()
        model = OneVsRestClassifier(svm).fit(seen, tags.fit_transform([row["labels"] for row in train]))
        return [list(given) for given in tags.inverse_transform(model.predict(unseen))]
    return svm.fit(seen, [row["label"] for row in train]).predict(unseen).tolist()


def score(rows, answers, metric):
    if metric == "pearson":
        return pearsonr([row["score"] for row in rows], answers).statistic
    if metric == "micro-f1":
        truths_and_answers = MultiLabelBinarizer().fit_transform([row["labels"] for row in rows] + answers)
        return f1_score(*np.split(truths_and_answers, 2), average="micro")
    truths = [row["label"] for row in rows]
    return accuracy_score(truths, answers) if metric == "label" else f1_score(truths, answers, average="macro")


def best_linear_model(splits, metric, embeddings, kinds=FEATURES):
    """Return the kind of features that does best on the validation rows, and that model's answers to the test rows."""
    features = feature_matrices(splits.train, splits.validation, embeddings)
    answers = {kind: fit_and_predict(splits.train, features[kind]) for kind in kinds}
    best = max(kinds, key=lambda kind: score(splits.validation, answers[kind], metric))
    return best, fit_and_predict(splits.final, feature_matrices(splits.final, splits.test, embeddings)[best])


def list_of_names(splits):
    """Return, for each test row, the longest matches of the training rows' spans, each with its commonest label."""
    labels = defaultdict(Counter)
    for row in splits.final:
        for span in row["spans"]:
            labels[row["text"][span["start"] : span["end"]]][span["label"]] += 1
    names = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    pattern = re.compile(rf"(?<!\w)(?:{names})(?!\w)")

    def span_of(match):
        return {"start": match.start(), "end": match.end(), "label": labels[match[0]].most_common(1)[0][0]}

    return [[span_of(match) for match in pattern.finditer(row["text"])] for row in splits.test]
