"""Find the column that says which rows come from one customer, conversation or document.

Such rows are a *group*, and are not independent. A model that was trained on some of them does better on the rest than
it will on a new customer. So a group stays on one side of a holdout, and counts as one item in a duel.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache

from tiltyard.core.console import say
from tiltyard.core.hashing import digest
from tiltyard.data.files.records import column_key
from tiltyard.data.rows.column_names import words_in
from tiltyard.data.rows.metadata import (
    cell_text,
    column_texts,
    is_off,
    look_like_labels,
    metadata_of,
    metadata_samples,
    require_column,
)
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import GroupSettings, ReadSettings

# Who or what a row comes from. Each names a group alone, or before a word of `_ID_WORDS` or `_NAME_WORDS`.
_SOURCE_WORDS = {
    *("customer", "cust", "client", "user", "account", "member", "patient", "student", "person", "participant"),
    *("author", "speaker", "sender", "reviewer", "caller", "visitor", "tenant", "company"),
    *("conversation", "conv", "dialogue", "dialog", "chat", "thread", "session", "call", "ticket", "case"),
    *("document", "doc", "article", "paper", "book", "contract", "file", "group"),
}
_ID_WORDS = {"id", "uid", "uuid", "guid", "key", "ref", "number", "num", "no", "nr", "hash"}
_NAME_WORDS = {"name", "email", "handle", "title", "url", "code"}
# An id of one of these sorts the rows into kinds, and new rows will be of the same kinds.
_KIND_WORDS = {
    *("label", "class", "category", "intent", "topic", "tag", "type", "status", "priority", "queue", "department"),
    *("language", "lang", "locale", "country", "region", "channel", "model", "version", "split", "fold"),
    *("annotator", "rater", "worker", "labeler", "labeller"),
    # These number the rows within a group.
    *("turn", "step", "sentence", "sent", "line", "chunk", "sample", "rollout", "seed"),
}
_NO_ID = {"", "none", "null", "nan", "n/a", "na", "-", "-1", "unknown", "anonymous", "guest", "[deleted]"}
# A column with fewer values lists all the sources that there are, and is no sample of them.
_FEWEST_GROUPS = 5
# A column only restates the labels if the label predicts its value on this share of the rows.
_SHARE_TOLD_BY_LABEL = 0.9


def group_column(rows: Sequence[Row], requested: str | None, logged_columns: Sequence[str] = ()) -> str | None:
    """Return the column that groups these rows: the one that --group names, or else a repeated id, if there is one.

    Among several ids, one of a customer or a document comes before any other, and then the one with the fewest groups,
    since a customer's conversations are no more independent than a conversation's rows.
    """
    if is_off(requested) or not rows:
        return None
    if requested:
        require_column(rows, requested, "--group")
        return requested

    candidates = []
    for column in metadata_samples(rows, logged_columns):
        if _is_source_name(column) or _is_id_name(column):
            ids = group_ids(rows, column)
            if _are_groups(ids, rows):
                candidates.append((not _is_source_name(column), len(set(ids) - {""}), column))
    usable = [column for _, count, column in sorted(candidates) if count >= _FEWEST_GROUPS]
    if candidates and not usable:
        _, count, column = min(candidates)
        say(
            f"Note: {column} has only {count} values, so a verdict holds for those {count} and not for new ones. "
            f"--by {column} tests each, and --group {column} asks about new ones."
        )
    return usable[0] if usable else None


def group_ids(rows: Sequence[Row], column: str) -> list[str]:
    """Return each row's group. It is empty for a row with no id, or with a placeholder such as "unknown"."""
    ids = [text.casefold() for text in column_texts(rows, column)]
    return ["" if text in _NO_ID else text for text in ids]


def trained_group_keys(row: Row, column: str | None) -> set[str]:
    """Return the key that a model's lineage stores for the group of a row that it was trained on, if it has one."""
    return {_group_key(column, group) for group in group_ids([row], column) if group} if column else set()


def in_trained_groups(rows: Sequence[Row], keys: set[str]) -> list[bool]:
    """Return whether a lineage's `keys` hold each row's group.

    Every column is tried, since an id that groups the training rows need not repeat among these.
    """
    key_of = cache(_group_key)
    return [
        any(key_of(column, cell_text(cell).casefold()) in keys for column, cell in metadata_of(row).items())
        for row in rows
    ]


def _group_key(column: str, group: str) -> str:
    return digest("group", column_key(column), group)


def grouped_clusters(rows: Sequence[Row], prompt_clusters: Sequence[str], settings: GroupSettings) -> list[str]:
    """Return each row's cluster in a duel: its group or, if it has none, the cluster of its prompt.

    A prompt that several groups share goes with the first of them. Joining those groups would let one "thanks" make a
    single item of all.
    """
    logged_columns: list[str] = settings.logged_columns() if isinstance(settings, ReadSettings) else []
    column = group_column(rows, settings.group, logged_columns)
    if not column:
        return list(prompt_clusters)
    if not settings.group:
        say(f"Rows with the same {column} count as one item. --group changes that.")
    cluster_of_prompt: dict[str, str] = {}
    for group, prompt in zip(group_ids(rows, column), prompt_clusters, strict=True):
        if group:
            cluster_of_prompt.setdefault(prompt, digest("group", group))
    return [cluster_of_prompt.get(prompt, prompt) for prompt in prompt_clusters]


def _words(column: str) -> list[str]:
    """Return the words of a column's own name, with `userid` and `filename` as two."""
    words = words_in(column)
    if "." in column and words[-1:] != ["id"]:  # `metadata.user` is a user, and so is `user.id`.
        words = words_in(column.rpartition(".")[2])
    for ending in ("id", "name"):
        if words and words[-1].endswith(ending) and words[-1].removesuffix(ending) in _SOURCE_WORDS:
            return [*words[:-1], words[-1].removesuffix(ending), ending]
    return words


def _is_source_name(column: str) -> bool:
    """Return whether a name is like `customer`, `customerId` or `id_user`. `customer_tier` and `is_member` are not."""
    words = _words(column)
    if len(words) == 1:
        return words[0] in _SOURCE_WORDS
    if words[:1] == ["id"]:
        return words[1] in _SOURCE_WORDS
    return len(words) > 1 and words[-2] in _SOURCE_WORDS and words[-1] in _ID_WORDS | _NAME_WORDS


def _is_id_name(column: str) -> bool:
    """Return whether a name is that of any other thing's id. A bare `id` is the row's own."""
    words = _words(column)
    return len(words) > 1 and not {"id", "uuid"}.isdisjoint((words[0], words[-1])) and _KIND_WORDS.isdisjoint(words)


def _are_groups(ids: Sequence[str], rows: Sequence[Row]) -> bool:
    """Return whether ids join rows that their prompts do not, and do not just restate the labels."""
    filled = [index for index, group in enumerate(ids) if group]
    group_count = len({ids[index] for index in filled})
    if not 1 < group_count < len(filled):
        return False

    groups_by_prompt = defaultdict(set)
    groups_by_answer: dict[str, Counter[str]] = defaultdict(Counter)
    answers = []
    for index in filled:
        row = rows[index]
        groups_by_prompt[row.prompt_key].add(ids[index])
        groups_by_answer[row.answer][ids[index]] += 1
        answers.append(row.answer)
    if sum(map(len, groups_by_prompt.values())) == group_count:
        return False  # Each group has one prompt.
    if 2 * sum(len(groups) > 1 for groups in groups_by_prompt.values()) > len(groups_by_prompt):
        return False  # The groups answer the same prompts, as the people in a survey do.
    told_by_label = sum(max(groups.values()) for groups in groups_by_answer.values())
    return not (look_like_labels(answers) and told_by_label >= _SHARE_TOLD_BY_LABEL * len(filled))
