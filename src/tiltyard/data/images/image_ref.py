"""An image, from a file or from bytes, read as a viewer shows it and known by its pixels."""

import base64
import hashlib
import io
import threading
import warnings
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from tiltyard.core.errors import TiltyardError, first_line, require

MAX_BYTES, MAX_PIXELS = 2**26, 2**26
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels or {MAX_BYTES:,} bytes. Make it smaller"
# Pillow reads others too, one of them by starting Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_ORIENTATION = 0x0112
_STRIP_PIXELS = 2**20
# Of 255. With fewer levels than this, different images become the same.
_NEARLY_BLACK = 4
_alive: "WeakValueDictionary[int, ImageRef]" = WeakValueDictionary()
_naming = threading.Lock()


class BadImage(ValueError):
    """What is wrong with it, and the remedy."""


class ImageRef(str):
    """As a text it is the mark that stands for it in a message, so whatever hashes a prompt tells images apart."""

    source: Path | bytes
    size: tuple[int, int]
    token: int
    """Every one of its tokens has this negative id. So trees and caches share an image, and never mix two."""

    @classmethod
    def read(cls, source: Path | bytes) -> "ImageRef":
        image = _viewed(source)
        mark = _mark(image)
        with _naming:
            ids = (-1 - (int(mark[-9:-1], 16) + step) % (2**31 - 1) for step in count())
            token = next(one for one in ids if _alive.get(one, mark) == mark)
            picture = _alive.setdefault(token, cls(mark))
            picture.source, picture.size, picture.token = source, image.size, token
        return picture

    @classmethod
    def of(cls, token: int) -> "ImageRef":
        return _alive[token]

    def open(self) -> Any:
        """As an RGB image of Pillow's."""
        with suppress(BadImage):
            if _mark(image := _viewed(self.source)) == self:
                return image
        raise TiltyardError(f"The image {self.source!s} has changed since it was read. Repeat the command.")

    def as_url(self, longest: int | None = None) -> str:
        """Exact, or else a small JPEG."""
        image, kind = self.open(), "jpeg" if longest else "png"
        if longest:
            image.thumbnail((longest, longest))
        return data_url(as_bytes(image, kind), kind)

    def __deepcopy__(self, _: Any) -> Self:
        return self


def any_images() -> bool:
    return bool(_alive)


def as_bytes(image: Any, kind: str) -> bytes:
    image.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def upright(image: Any) -> Any:
    """Turned as its camera recorded, in sRGB, and on white where it is transparent."""
    from PIL import Image, ImageCms, ImageOps

    if image.width * image.height > MAX_PIXELS:
        raise BadImage(_TOO_LARGE)
    image.load()
    if image.getexif().get(_ORIENTATION, 1) != 1:  # Otherwise this would only make a copy.
        image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _in_8_bits(image)
    clear = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if profile := image.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError, OSError):  # Viewers also pass over a profile that does not fit.
            own, usual = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, own, usual, outputMode="RGB")
    shown = Image.new("RGB", image.size, "white")
    for box in _strips(image):
        strip = image.crop(box).convert("RGBA" if clear else "RGB").convert("RGB")
        shown.paste(strip, box, mask=clear.crop(box) if clear else None)
    return shown


def _in_8_bits(image: Any) -> Any:
    """Scale a grey image of floats, or of 16 or 32 bits, which Pillow would clip to the range 0 to 255.

    Such a file does not say which value is white, so the least usual one that is high enough is taken. The image is
    never stretched to its own range, which would make a dark image and a bright one the same.
    """
    from PIL import Image

    values = np.asarray(image)
    lowest = float(values.min())
    highest = float(values.max())
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((white for white in whites if highest <= white), None)
    if white is None or lowest < 0 or 0 < highest * 255 / white < _NEARLY_BLACK:
        raise BadImage(
            f"has values from {lowest:g} to {highest:g}, so it is not clear which is white. "
            "Scale it, and save it with 8 bits a channel"
        )
    levels = np.rint(values * 255) if white == 1 else values // (white // 255)
    scaled = Image.fromarray(levels.astype(np.uint8))
    scaled.info = dict(image.info)
    return scaled


def _strips(image: Any) -> list[tuple[int, int, int, int]]:
    """Return boxes that cover the image from the top, so that a large one is never copied whole."""
    rows = max(_STRIP_PIXELS // max(image.width, 1), 1)
    return [(0, top, image.width, min(top + rows, image.height)) for top in range(0, image.height, rows)]


def _viewed(source: Path | bytes) -> Any:
    pillow = require("PIL.Image", "vision")
    try:
        if isinstance(source, Path) and not source.is_file():
            raise BadImage("does not exist. Give a path from the working folder, or from the data's own")
        if (source.stat().st_size if isinstance(source, Path) else len(source)) > MAX_BYTES:
            raise BadImage(_TOO_LARGE)
        file = source if isinstance(source, Path) else io.BytesIO(source)
        with warnings.catch_warnings(action="ignore"), pillow.open(file, formats=_FORMATS) as image:
            return upright(image)
    except BadImage:
        raise
    except MemoryError as error:
        raise BadImage("does not fit in memory once it is unpacked. Make it smaller") from error
    except pillow.DecompressionBombError as error:
        raise BadImage(_TOO_LARGE) from error
    except pillow.UnidentifiedImageError as error:
        raise BadImage(f"is none of {', '.join(_FORMATS)}. Save it as one of those") from error
    except Exception as error:  # Each decoder fails in its own way.
        raise BadImage(f"cannot be read ({first_line(error)}). Save it again") from error


def _mark(image: Any) -> str:
    pixels = hashlib.sha256(f"{image.size}".encode())
    for box in _strips(image):
        pixels.update(image.crop(box).tobytes())
    return f"<image {pixels.hexdigest()[:16]}>"
