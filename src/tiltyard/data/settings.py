"""The settings that every command with data shares: which rows to read, and how to render them for a model.

A command's settings inherit from these classes, and each field's docstring is its text in `--help`.
"""

from pathlib import Path
from typing import Any

from pydantic import Field, field_serializer

from tiltyard.core.settings import Settings

Source = Any
"""Where rows come from: a file, folder, glob or Hub id. In Python, also a list of dicts, a DataFrame or a data set."""
COLUMN_PREFIX = "column:"
"""The prefix of a contestant whose answers are already in the data, as in `--king column:old_answer`."""


class ReadSettings(Settings):
    """Which split and columns to read, and what to do with a broken row."""

    split: str | None = None
    """The split of a folder, table or Hub data set: `test` or, on the Hub, `train[:1000]`. A folder's is `train`."""
    prompt_column: str | None = None
    """The column that holds the user's message."""
    pair_column: str | None = None
    """The column that holds a second text to compare with the first, or `none`. Default: a usual name, if any."""
    answer_column: str | None = None
    """The column that holds the answer, or `none`. Default: it is told by its name and contents."""
    text_column: str | None = None
    """The column that holds plain text."""
    messages_column: str | None = None
    """The column that holds a conversation."""
    image_column: str | None = None
    """The column that holds images or their paths, or `none`. Default, for an image-text model: image or images."""
    fetch_images: bool = False
    """Download the images that rows name by URL."""
    skip_bad_rows: bool = False
    """Count broken rows and go on, instead of stopping at the first."""

    def logged_columns(self) -> list[str]:
        """Return the columns that hold a contestant's answers, and so are neither a prompt nor a reference."""
        # Only some commands have these settings.
        contestants = [str(getattr(self, name, "")) for name in ("challenger", "king", "teacher")]
        return [name.partition(":")[2] for name in contestants if name.lower().startswith(COLUMN_PREFIX)]

    @property
    def reads_tasks(self) -> bool:
        """Whether rows are tasks for an environment, which may write the prompt itself from any columns."""
        return getattr(self, "environment", None) is not None

    @property
    def needs_true_answers(self) -> bool:
        """Whether the rows' answers are learnt or scored against, so that it matters which column holds them."""
        return not self.reads_tasks

    @property
    def wants_labels(self) -> bool:
        """Whether the answers are known to be labels, tags or scores, so that some column must hold them."""
        names_labels = str(getattr(self, "labels", None)).strip().lower() != "none"
        return names_labels or getattr(self, "task", None) in ("label", "multi-label", "score")

    @property
    def may_lack_answers(self) -> bool:
        """Whether rows with no answer are usual, as they are for a teacher. Only a column's name then makes it one."""
        return not self.needs_true_answers or hasattr(self, "teacher")

    @field_serializer("data", "eval_data", "shots_data", check_fields=False)
    def _name_source(self, source: Source) -> str | None:
        """Return a source as it is shown in messages and saved with a run, which never holds the rows themselves."""
        if source is None:
            return None
        return str(source) if isinstance(source, str | Path) else "<rows in memory>"


class GroupSettings(Settings):
    """Which rows are not independent of each other."""

    group: str | None = None
    """The column whose equal values count as one item and are held out together, or `none`. Default: a repeated id."""


class SplitSettings(GroupSettings):
    """Which rows a training command holds out."""

    time: str | None = None
    """The column by which the latest rows are held out, or `none`. Default: a column of dates, if any."""


class RenderSettings(Settings):
    """How a row becomes the tokens that a model reads."""

    chat_template: str | None = None
    """A Jinja file (or its text) to use as the chat template, or `builtin`."""
    system: str | None = None
    """A system prompt to put in every row, in place of the row's own."""
    max_seq_len: int | None = Field(None, ge=2)
    """The most tokens in a row. Default: the model's context, at most 4,096 in training."""
    image_options: dict[str, Any] = Field(default_factory=dict)
    """Settings of the model's image processor, such as do_image_splitting. A trained model keeps them."""
