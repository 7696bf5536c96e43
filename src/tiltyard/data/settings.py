"""Which rows to read, and how to show them to a model."""

from pathlib import Path
from typing import Any

from pydantic import Field, field_serializer

from tiltyard.core.settings import Settings

# A file, folder, glob or Hub id; in Python, also a list of dicts, a DataFrame or a data set.
Source = Any
COLUMN = "column:"


class ReadSettings(Settings):
    split: str | None = None
    """The split of a folder or a Hub data set, such as `test` or, on the Hub, `train[:1000]`. Default: `train`."""
    prompt_column: str | None = None
    """The column that holds the user's message."""
    answer_column: str | None = None
    """The column that holds the answer."""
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
        """Those that hold a side's answers, and so are neither a prompt nor a reference."""
        sides = (str(getattr(self, side, "")) for side in ("challenger", "king", "teacher"))
        return [side.partition(":")[2] for side in sides if side.lower().startswith(COLUMN)]

    @property
    def reads_tasks(self) -> bool:
        """An environment may write the prompt itself, from any columns."""
        return getattr(self, "environment", None) is not None

    @field_serializer("data", "eval_data", "shots_data", check_fields=False)
    def _name_source(self, source: Source) -> str | None:
        if source is None:
            return None
        return str(source) if isinstance(source, str | Path) else "<rows in memory>"


class RenderSettings(Settings):
    chat_template: str | None = None
    """A Jinja file (or its text) to use as the chat template, or `builtin`."""
    system: str | None = None
    """A system prompt to put in every row, in place of the row's own."""
    max_seq_len: int | None = Field(None, ge=2)
    """The most tokens in a row. Default: the model's context, at most 4,096 in training."""
    image_options: dict[str, Any] = Field(default_factory=dict)
    """Settings of the model's image processor, such as do_image_splitting. A trained model keeps them."""
