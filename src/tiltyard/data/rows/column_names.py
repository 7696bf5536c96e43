"""What a column's name suggests that it holds.

Layouts go by whole names, such as `prompt`. The functions here go by the words in a name, so that `Review Text`,
`entailment_label_En` and `isSpam` say something too. A name is only ever a hint: what a column holds must agree.
"""

import re
from typing import Any

# The usual names of the column for each part of a row, in order of preference.
MESSAGES = ("messages", "conversations", "conversation")
PROMPT = ("prompt", "instruction", "question", "problem", "query", "input")
CONTEXT = ("input", "context")
ANSWER = ("completion", "output", "response", "solution", "answer", "target")
LABEL = ("label_text", "label_name", "label", "labels", "category", "class", "intent", "sentiment")
CHOSEN = ("chosen", "preferred_output")
REJECTED = ("rejected", "non_preferred_output")
SYSTEM = ("system", "system_prompt")

_LABEL_WORDS = {"label", "labels", "class", "intent", "sentiment", "gold", "truth", "emotion", "polarity", "stance"}
# These often hold the label, but as often only sort the rows.
_WEAK_LABEL_WORDS = {"category", "topic", "tag", "target", "type", "genre", "queue", "department", "team", "y"}
_TAG_WORDS = {"tags", "intents", "categories", "classes", "topics", "genres", "emotions", "aspects", "codes"}
_SCORE_WORDS = {"score", "similarity", "relatedness", "relevance"}
_RATING_WORDS = {"rating", "stars", "star", "grade"}
_TEXT_WORDS = {
    *("text", "sentence", "utterance", "message", "review", "comment", "content", "body", "tweet", "document"),
    *("description", "email", "sms", "post", "article", "abstract", "narrative", "ticket", "phrase", "headline"),
}
# What a system answered, or how sure it was.
_LOGGED_WORDS = {
    *("pred", "preds", "predicted", "prediction", "predictions", "guess", "gpt", "chatgpt", "llm", "model"),
    *("claude", "gemini", "baseline", "teacher", "old", "new", "confidence", "probability", "prob", "proba"),
}
_EXPLANATION_WORDS = {"explanation", "rationale", "reason", "reasoning", "justification", "note", "notes"}
_METADATA_WORDS = {
    *("id", "idx", "index", "uid", "uuid", "guid", "unnamed", "split", "fold", "subset", "partition"),
    *("date", "time", "timestamp", "created", "updated", "year", "url", "link", "file", "filename", "path"),
    *("user", "username", "author", "annotator", "rater", "worker", "length", "count", "version"),
}

_CAMEL_CASE_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W\d_]+|\d+")


def words_in(name: Any) -> list[str]:
    """Return the words and numbers of a name in lower case: "gpt4-Label" gives gpt, 4 and label."""
    return _WORD.findall(_CAMEL_CASE_BREAK.sub(" ", str(name)).casefold())


def is_label_name(name: Any) -> bool:
    """Return whether a name says that its column holds labels, as `intent`, `gold_label` and `is_spam` do."""
    return is_yes_no_name(name) or not _LABEL_WORDS.isdisjoint(words_in(name))


def is_yes_no_name(name: Any) -> bool:
    """Return whether a name asks for a yes or a no, as `is_spam` does."""
    words = words_in(name)
    return len(words) > 1 and words[0] in ("is", "has")


def may_be_label_name(name: Any) -> bool:
    """Return whether a name is one that labels often have, though other columns have it too, as `category` is."""
    return not (_WEAK_LABEL_WORDS | _RATING_WORDS).isdisjoint(words_in(name))


def is_tags_name(name: Any) -> bool:
    """Return whether a name says that a row has several labels. `labels` does not: transformers calls one label so."""
    return not _TAG_WORDS.isdisjoint(words_in(name))


def is_score_name(name: Any) -> bool:
    """Return whether a name says that its column holds a quantity."""
    return not _SCORE_WORDS.isdisjoint(words_in(name))


def is_text_name(name: Any) -> bool:
    """Return whether a name is one that the text to read often has."""
    return not _TEXT_WORDS.isdisjoint(words_in(name))


def ends_in_text_word(name: Any) -> bool:
    """Return whether a name calls its column a text, as `review_body` does and `review_type` does not."""
    return not _TEXT_WORDS.isdisjoint(words_in(name)[-1:])


def is_explanation_name(name: Any) -> bool:
    """Return whether a name says that its column explains the answer, and so would give it away."""
    return not _EXPLANATION_WORDS.isdisjoint(words_in(name))


def is_logged_answer_name(name: Any) -> bool:
    """Return whether a name says that a system wrote the column."""
    return not _LOGGED_WORDS.isdisjoint(words_in(name))


def is_metadata_name(name: Any) -> bool:
    """Return whether a name ends as those of ids, dates, splits and authors do. `user_message` does not."""
    words = [word for word in words_in(name) if not word.isdigit() and word != "at"]
    return bool(words) and words[-1] in _METADATA_WORDS
