"""A metric that is fair to a model which answers in sentences."""

import re

LABELS = re.compile(r"\b(yes|no|circle|rectangle|triangle|red|green|blue|black|gr[ae]y|teal|brown|yellow)\b")


def first_label(answer, reference):
    found = LABELS.search(answer.lower())
    return float(bool(found) and found[0].replace("grey", "gray") == reference)
