"""Put a row's images into its messages, whether a column or a message's own parts name them."""

import base64
import json
import os
from collections.abc import Callable
from typing import Any
from urllib.request import urlopen

from tiltyard.core.errors import first_line
from tiltyard.data.images.image_ref import MAX_BYTES, BadImage, ImageRef, as_bytes, data_url, upright
from tiltyard.data.rows.messages import SLOT, BadRow, is_blank, unpack
from tiltyard.data.rows.row import Message, Row

IMAGE_COLUMNS = ("image", "images", "image_path")
MOST_IMAGES = 64
# Where LLaVA's and LLaMA-Factory's layouts want an image.
_TAG = "<image>"


class Attacher:
    """For one reading. Without `files` or `fetch`, it opens nothing but the bytes that it is given."""

    def __init__(self, files: bool = False, fetch: bool = False) -> None:
        self.files, self.fetch, self._read = files, fetch, dict[Any, ImageRef]()

    def attach(self, row: Row, cell: Any = None) -> None:
        packed = cell if isinstance(cell, str) and cell.startswith("[") else None
        cell = unpack(packed, "the list of images") if packed else cell
        listed = [one for one in (cell if isinstance(cell, list) else [cell]) if not is_blank(one)]
        said = row.messages + (row.rejected or [])
        if listed and not any(given is None for one in said for given in one.get("images", ())):
            _make_slots(row.messages, len(listed))
        named = [given for one in said for given in one.get("images", ())]
        if (slots := sum(given is None for given in named)) != len(listed):
            raise BadRow(f"the messages have a place for {slots} images, and the image column holds {len(listed)}.")
        if len(named) > MOST_IMAGES:
            raise BadRow(f"the row has more than {MOST_IMAGES} images. Split it.")
        waiting = iter(listed)
        for message in (one for one in said if "images" in one):
            pictures = [self._picture(next(waiting) if given is None else given, row) for given in message["images"]]
            pieces = zip(message["content"].split(SLOT), [*pictures, ""], strict=True)
            message |= {"content": "".join(text + mark for text, mark in pieces), "images": pictures}
        if packed:
            row.paths[packed] = json.dumps([row.paths.get(str(one), one) for one in listed])
        if named:
            row.fields = _swapped(row.fields, _as_text)

    def _picture(self, given: Any, row: Row) -> ImageRef:
        if isinstance(given, dict):
            given = next((given[key] for key in ("bytes", "url", "path") if given.get(key)), None)
        name = "" if not isinstance(given, str) or given.startswith("data:") else f" {given[:200]!r}"
        try:
            source = self._source(given, row)
            if source not in self._read:
                self._read[source] = ImageRef.read(self._fetched(source) if isinstance(source, str) else source)
            return self._read[source]
        except BadImage as error:
            raise BadRow(f"the image{name} {error}.") from error

    def _source(self, given: Any, row: Row) -> Any:
        """Bytes, a path, or a URL as a text."""
        if isinstance(given := _as_text(given), str) and given.startswith("data:"):
            try:
                return base64.b64decode(given.partition(",")[2])
            except ValueError as error:
                raise BadImage("is not valid base64. Encode it again") from error
        if not self.files:
            raise BadImage("is not opened by this server. Send its bytes in a data: URL")
        if not isinstance(given, str) or "\0" in given:
            raise BadImage("is no path, URL or image. Give one of those")
        if given.lower().startswith(("http://", "https://")):
            if not self.fetch:
                raise BadImage("is a URL. Pass --fetch-images to download it, or --image-column none for no images")
            return given
        name = given.strip().removeprefix("file://")
        path = row.path(name).absolute()
        if "\\" in name and not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a long name)
            path = row.path(name.replace("\\", "/")).absolute()
        row.paths[given] = str(path)
        return path

    def _fetched(self, url: str) -> bytes:
        try:
            with urlopen(url, timeout=30) as reply:
                return bytes(reply.read(MAX_BYTES + 1))
        except Exception as error:
            raise BadImage(f"did not download ({first_line(error)}). Check the address") from error


def portable(row: Row) -> dict[str, Any]:
    """Its columns, for a file in another folder."""
    return dict(_swapped(row.fields, lambda one: row.paths.get(one, one) if isinstance(one, str) else one))


def _make_slots(messages: list[Message], count: int) -> None:
    """At the text's own tags or, as TRL does it, at the head of the user's first turn."""
    asking = [one for one in messages if one["role"] == "user"]
    if not asking or any("images" in one for one in messages):
        raise BadRow("the images of a column need a user's message, with no image of its own, to go into.")
    if not any(_TAG in one["content"] for one in asking):
        asking[0]["content"] = _TAG * count + asking[0]["content"]
    for one in (one for one in asking if _TAG in one["content"]):
        text = one["content"].replace(SLOT, "")
        one |= {"content": text.replace(_TAG, SLOT), "images": [None] * text.count(_TAG)}


def _as_text(value: Any) -> Any:
    """An image in memory, as JSON can hold it."""
    if hasattr(value, "getexif"):
        try:
            return data_url(as_bytes(upright(value), "png"), "png")
        except (OSError, BadImage) as error:
            raise BadRow(f"an image cannot be read ({first_line(error)}). Save it again.") from error
    return data_url(value, "*") if isinstance(value, bytes) else str(value) if hasattr(value, "__fspath__") else value


def _swapped(value: Any, swap: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _swapped(part, swap) for key, part in value.items()}
    return [_swapped(part, swap) for part in value] if isinstance(value, list) else swap(value)
