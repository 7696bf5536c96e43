"""Fit the linear layer of an n-gram model with scikit-learn: an SVM for labels and tags, and ridge for a score."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC

from tiltyard.models.ngrams import NgramLayer, tf_idf
from tiltyard.targets.target import Head

# A bucket is a feature if this many texts have it. The commonest are kept, up to this many weights in all.
_FEWEST_TEXTS = 2
_MAX_WEIGHTS = 2**23
_FEWEST_FEATURES_ALLOWED = 2**14
# This is liblinear's own tolerance. scikit-learn's is a thousand times finer, which takes longer and gains nothing.
_SVM_TOLERANCE = 0.1
_RIDGE_PENALTY = 2.0
# The margin of a label that no row has. An SVM aims at -1 for those that a row does not have.
_ABSENT_MARGIN = -2.0

Solution = tuple[NDArray[np.float64], NDArray[np.float64]]
"""A weight, shaped [output, feature], and a bias."""


def fit_ngrams(head: Head, counts: csr_array, truths: NDArray[Any]) -> NgramLayer:
    """Return the layer for texts with these n-gram `counts`. `truths` are as `head.encode` gives them.

    For labels and tags its logits are an SVM's margins, which have yet to be calibrated.
    """
    outputs = len(head.outputs)
    texts_with = np.bincount(counts.indices, minlength=1)
    most_features = max(_MAX_WEIGHTS // outputs, _FEWEST_FEATURES_ALLOWED)
    candidates = np.flatnonzero(texts_with >= min(_FEWEST_TEXTS, counts.shape[0]))
    buckets = np.sort(candidates[np.argsort(-texts_with[candidates], kind="stable")[:most_features]])
    idf = (np.log((1 + counts.shape[0]) / (1 + texts_with[buckets])) + 1).astype(np.float32)

    solve = _SOLVERS[head.problem_type]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        weight, bias = solve(tf_idf(counts, buckets, idf).astype(np.float64), truths, outputs)
    return NgramLayer(buckets, idf, np.ascontiguousarray(weight.T, np.float32), bias.astype(np.float32))


def _solve_labels(features: csr_array, truths: NDArray[Any], outputs: int) -> Solution:
    """Return one SVM for each label against the rest. Each label counts equally, however few its rows."""
    weight = np.zeros((outputs, features.shape[1]))
    bias = np.full(outputs, _ABSENT_MARGIN)
    present = np.unique(truths)
    if len(present) == 1:
        bias[present] = -_ABSENT_MARGIN
        return weight, bias
    svm = LinearSVC(class_weight="balanced", dual=True, tol=_SVM_TOLERANCE, random_state=0)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # It doubts labels that have a row or two.
        svm.fit(features, truths)
    # Two labels share one SVM, whose margin favours the second.
    signs = np.array([-1, 1]) if len(present) == 2 else np.ones(len(present))
    weight[present] = signs[:, None] * svm.coef_
    bias[present] = signs * svm.intercept_
    return weight, bias


def _solve_tags(features: csr_array, truths: NDArray[Any], outputs: int) -> Solution:
    """Return one SVM for each tag, whose margin is positive where a text has it."""
    solutions = [_solve_labels(features, has_tag.astype(np.int64), outputs=2) for has_tag in truths.T]
    return np.stack([weight[1] for weight, _ in solutions]), np.array([bias[1] for _, bias in solutions])


def _solve_score(features: csr_array, truths: NDArray[Any], outputs: int) -> Solution:
    ridge = Ridge(_RIDGE_PENALTY).fit(features, truths.astype(np.float64).reshape(-1))
    return ridge.coef_[None], np.array([ridge.intercept_])


_SOLVERS = {
    "single_label_classification": _solve_labels,
    "multi_label_classification": _solve_tags,
    "regression": _solve_score,
}
