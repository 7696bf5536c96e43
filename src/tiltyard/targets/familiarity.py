"""Tell whether a text is unlike those that a model was trained on, from the features that its head reads.

A classifier's confidence says little here, since it must share out its probability among the labels whatever it reads.
The measure is the Mahalanobis distance to the nearest label's mean (Lee and others, 2018). It takes only means and one
covariance, so a saved model holds nothing of any single row.
"""

import math
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from scipy.special import stdtrit
from torch import Tensor

from tiltyard.core import safe_files
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import FAMILIARITY_FILE

UNFAMILIAR_SHARE = 0.01
"""The share of texts like the training rows that are marked as unfamiliar."""
_FORMAT_VERSION = "1"


@dataclass
class Familiarity:
    """The training rows' distribution of features, and the distance from it at which a text is unfamiliar."""

    whitening: Tensor
    """Turns features into a space where the distance is Euclidean. Shaped [width, width]."""
    centres: Tensor
    """Each label's mean in that space, shaped [label, width]."""
    threshold: float = math.inf
    none_label: str | None = None
    """The answer for an unfamiliar text, if the model has one."""

    @classmethod
    def fit(cls, features: Tensor, classes: Tensor) -> "Familiarity":
        """Return the distribution of features, shaped [row, width], whose rows have these class numbers."""
        _, classes, counts = classes.unique(return_inverse=True, return_counts=True)
        features = features.double()
        means = features.new_zeros(len(counts), features.shape[1]).index_add(0, classes, features) / counts[:, None]
        residuals = features - means[classes]
        variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(features))
        # Adding the mean variance keeps directions that few rows have not explored from deciding everything.
        whitening = axes * (variances + variances.mean()).clamp(min=1e-8).rsqrt()
        return cls(whitening.float().contiguous(), (means @ whitening).float())

    def distances(self, features: Tensor) -> Tensor:
        """Return each row's distance from the nearest centre, from [row, width] to [row]."""
        return torch.cdist(features @ self.whitening, self.centres).amin(1)

    def save(self, folder: Path) -> None:
        """Write it beside a model's weights."""
        metadata = {"format_version": _FORMAT_VERSION, "none_label": self.none_label or ""}
        tensors = {"whitening": self.whitening, "centres": self.centres, "threshold": torch.tensor(self.threshold)}
        with safe_files.scratch(folder) as scratch:
            save_file(tensors, scratch / FAMILIARITY_FILE, metadata)
            safe_files.install(scratch, folder)

    @classmethod
    def load(cls, folder: Path) -> "Familiarity | None":
        """Return what `save` wrote, or None if the model has no such file."""
        path = folder / FAMILIARITY_FILE
        if not path.exists():
            return None
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format_version") != _FORMAT_VERSION:
                    raise TiltyardError(f"{path} has a format that this release does not know. Upgrade Tiltyard.")
                whitening, centres, threshold = map(file.get_tensor, ("whitening", "centres", "threshold"))
        except SafetensorError as error:
            raise TiltyardError(f"{path} is damaged: {error}. Copy or train the model again.") from error
        return cls(whitening, centres, float(threshold), metadata["none_label"] or None)


def upper_bound(values: Tensor, share: float) -> float:
    """Return the number that `share` of further values are expected to exceed."""
    count = len(values)
    rank = math.ceil((1 - share) * (count + 1))
    if rank <= count:
        return float(values.kthvalue(rank).values)
    # So few values do not reach that far into their tail. The bound is then that of a normal distribution.
    deviations = stdtrit(count - 1, 1 - share) * math.sqrt(1 + 1 / count)
    return float(max(values.max(), values.mean() + deviations * values.std()))


def is_blank(text: str) -> bool:
    """Return whether a text has only spaces and punctuation. Its features lie amid all others, and look familiar."""
    return all(unicodedata.category(character)[0] in "PZC" for character in text)
