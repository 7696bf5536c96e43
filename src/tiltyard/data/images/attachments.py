"""Put a row's images into its messages, whether a column or a message's own parts name them.

A message arrives with an `IMAGE_PLACEHOLDER` character in its content for each image, and a list under "images" of
where each comes from. None in that list means the next image of the row's image column. It leaves with an `ImageRef` in
both places.
"""

import base64
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from tiltyard.core.errors import first_line
from tiltyard.data.images.image_ref import MAX_BYTES, BadImage, ImageRef, as_bytes, as_displayed, data_url
from tiltyard.data.rows.messages import IMAGE_PLACEHOLDER, BadRow, is_blank, unpack
from tiltyard.data.rows.row import Message, Row, images_in

IMAGE_COLUMNS = ("image", "images", "image_path")
MAX_IMAGES_PER_ROW = 64
# What LLaVA's and LLaMA-Factory's layouts write where they want an image.
_IMAGE_TAG = "<image>"
_DOWNLOAD_SECONDS = 30


class Attacher:
    """Attaches images to the rows of one reading, and reads each distinct source once.

    It opens paths only with `files`, and downloads URLs only with `fetch` as well. Otherwise, as in a server, it reads
    nothing but the bytes that it is given.
    """

    def __init__(self, files: bool = False, fetch: bool = False) -> None:
        self.files = files
        self.fetch = fetch
        self._images_by_source: dict[bytes | Path | str, ImageRef] = {}

    def attach(self, row: Row, cell: Any = None) -> None:
        """Read the row's images and put them into its messages, in place. Raises `BadRow` if one cannot be used.

        `cell` is the value of the row's image column: one image, a list of them, or such a list as text.
        """
        list_as_text = cell if isinstance(cell, str) and cell.startswith("[") else None
        if list_as_text:
            cell = unpack(list_as_text, "the list of images")
        cell_items = cell if isinstance(cell, list) else [cell]
        column_images = [item for item in cell_items if not is_blank(item)]

        messages = row.messages + (row.rejected or [])
        if column_images and not _count_open_slots(messages):
            _make_slots(row.messages, len(column_images))
        open_slots = _count_open_slots(messages)
        if open_slots != len(column_images):
            raise BadRow(
                f"the messages have a place for {open_slots} images, and the image column holds {len(column_images)}."
            )
        image_count = len(images_in(messages))
        if image_count > MAX_IMAGES_PER_ROW:
            raise BadRow(f"the row has more than {MAX_IMAGES_PER_ROW} images. Split it.")

        unplaced = iter(column_images)
        for message in messages:
            if "images" in message:
                values = [next(unplaced) if value is None else value for value in message["images"]]
                _fill_slots(message, [self._read_image(value, row) for value in values])

        # The row's columns may be written to another file, so they must hold JSON and be able to name full paths.
        if list_as_text:
            row.paths[list_as_text] = json.dumps([row.paths.get(str(value), value) for value in column_images])
        if image_count:
            row.fields = _map_leaves(row.fields, _as_json_value)

    def _read_image(self, value: Any, row: Row) -> ImageRef:
        """Return the image that a cell or a message's part names or holds."""
        if isinstance(value, dict):  # As the datasets library and OpenAI's API wrap an image.
            value = next((value[key] for key in ("bytes", "url", "path") if value.get(key)), None)
        try:
            source = self._locate(value, row)
            if source not in self._images_by_source:
                file_or_bytes = _download(source) if isinstance(source, str) else source
                self._images_by_source[source] = ImageRef.read(file_or_bytes)
            return self._images_by_source[source]
        except BadImage as error:
            has_name = isinstance(value, str) and not value.startswith("data:")
            subject = f"the image {value[:200]!r}" if has_name else "the image"
            raise BadRow(f"{subject} {error}.") from error

    def _locate(self, value: Any, row: Row) -> bytes | Path | str:
        """Return an image's bytes, its path or its URL, if this attacher may open it. `row.paths` records a path."""
        value = _as_json_value(value)
        if isinstance(value, str) and value.startswith("data:"):
            try:
                return base64.b64decode(value.partition(",")[2])
            except ValueError as error:
                raise BadImage("is not valid base64. Encode it again") from error
        if not self.files:
            raise BadImage("is not opened by this server. Send its bytes in a data: URL")
        if not isinstance(value, str) or "\0" in value:
            raise BadImage("is no path, URL or image. Give one of those")
        if value.lower().startswith(("http://", "https://")):
            if not self.fetch:
                raise BadImage("is a URL. Pass --fetch-images to download it, or --image-column none for no images")
            return value
        name = value.strip().removeprefix("file://")
        path = row.path(name).absolute()
        # The data may have been written on Windows.
        if "\\" in name and not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a long name)
            path = row.path(name.replace("\\", "/")).absolute()
        row.paths[value] = str(path)
        return path


def fields_with_full_paths(row: Row) -> dict[str, Any]:
    """Return a row's columns with the full path of each image, so that they can be saved in another folder."""

    def with_full_path(value: Any) -> Any:
        return row.paths.get(value, value) if isinstance(value, str) else value

    return dict(_map_leaves(row.fields, with_full_path))


def _count_open_slots(messages: list[Message]) -> int:
    """Return how many images the messages expect from the row's image column."""
    return sum(value is None for value in images_in(messages))


def _make_slots(messages: list[Message], count: int) -> None:
    """Make slots for a column's images: at the text's <image> tags or, as TRL does, to open the user's first turn."""
    user_messages = [message for message in messages if message["role"] == "user"]
    if not user_messages or any("images" in message for message in messages):
        raise BadRow("the images of a column need a user's message, with no image of its own, to go into.")
    if not any(_IMAGE_TAG in message["content"] for message in user_messages):
        user_messages[0]["content"] = _IMAGE_TAG * count + user_messages[0]["content"]
    for message in user_messages:
        if _IMAGE_TAG in message["content"]:
            text = message["content"].replace(IMAGE_PLACEHOLDER, "")
            message["content"] = text.replace(_IMAGE_TAG, IMAGE_PLACEHOLDER)
            message["images"] = [None] * text.count(_IMAGE_TAG)


def _fill_slots(message: Message, images: list[ImageRef]) -> None:
    """Replace each slot of a message with its image's tag."""
    content, *texts_after = message["content"].split(IMAGE_PLACEHOLDER)
    for image, text_after in zip(images, texts_after, strict=True):
        content += image + text_after
    message["content"] = content
    message["images"] = images


def _download(url: str) -> bytes:
    """Return the bytes at a URL. Reading stops just past the limit of an image's size, which is enough to refuse it."""
    try:
        with urlopen(url, timeout=_DOWNLOAD_SECONDS) as reply:
            return bytes(reply.read(MAX_BYTES + 1))
    except Exception as error:
        raise BadImage(f"did not download ({first_line(error)}). Check the address") from error


def _as_json_value(value: Any) -> Any:
    """Return a Pillow image or bytes as a data: URL, a path as a string, and anything else unchanged."""
    if hasattr(value, "getexif"):  # This finds a Pillow image without importing Pillow.
        try:
            return data_url(as_bytes(as_displayed(value), kind="png"), kind="png")
        except (OSError, BadImage) as error:
            raise BadRow(f"an image cannot be read ({first_line(error)}). Save it again.") from error
    if isinstance(value, bytes):
        return data_url(value, kind="*")
    if hasattr(value, "__fspath__"):
        return str(value)
    return value


def _map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Return a copy of nested dicts and lists, with `function` applied to everything else in them."""
    if isinstance(value, dict):
        return {key: _map_leaves(item, function) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_leaves(item, function) for item in value]
    return function(value)
