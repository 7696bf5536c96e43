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

from tiltyard.core.errors import TiltyardError, first_line, require

MAX_BYTES, MAX_PIXELS = 2**26, 2**26
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels or {MAX_BYTES:,} bytes. Make it smaller"
# Pillow reads others too, one of them by starting Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_alive: "WeakValueDictionary[int, Picture]" = WeakValueDictionary()
_naming = threading.Lock()


class BadPicture(ValueError):
    """What is wrong with it, and the remedy."""


class Picture(str):
    """As a text it is the mark that stands for it in a message, so whatever hashes a prompt tells images apart."""

    source: Path | bytes
    size: tuple[int, int]
    token: int
    """Every one of its tokens has this negative id. So trees and caches share an image, and never mix two."""

    @classmethod
    def read(cls, source: Path | bytes) -> "Picture":
        image = _viewed(source)
        mark = _mark(image)
        with _naming:
            ids = (-1 - (int(mark[-9:-1], 16) + step) % (2**31 - 1) for step in count())
            token = next(one for one in ids if _alive.get(one, mark) == mark)
            picture = _alive.setdefault(token, cls(mark))
            picture.source, picture.size, picture.token = source, image.size, token
        return picture

    @classmethod
    def of(cls, token: int) -> "Picture":
        return _alive[token]

    def open(self) -> Any:
        """As an RGB image of Pillow's."""
        with suppress(BadPicture):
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


def any_pictures() -> bool:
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
        raise BadPicture(_TOO_LARGE)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to their lowest 8.
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    clear = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if profile := image.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError, OSError):  # Viewers also pass over a profile that does not fit.
            own, usual = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, own, usual, outputMode="RGB")
    shown = Image.new("RGB", image.size, "white")
    shown.paste(image.convert("RGBA" if clear else "RGB").convert("RGB"), mask=clear)
    return shown


def _viewed(source: Path | bytes) -> Any:
    pillow = require("PIL.Image", "vision")
    try:
        if isinstance(source, Path) and not source.is_file():
            raise BadPicture("does not exist. Give a path from the working folder, or from the data's own")
        if (source.stat().st_size if isinstance(source, Path) else len(source)) > MAX_BYTES:
            raise BadPicture(_TOO_LARGE)
        file = source if isinstance(source, Path) else io.BytesIO(source)
        with warnings.catch_warnings(action="ignore"), pillow.open(file, formats=_FORMATS) as image:
            return upright(image)
    except BadPicture:
        raise
    except pillow.DecompressionBombError as error:
        raise BadPicture(_TOO_LARGE) from error
    except pillow.UnidentifiedImageError as error:
        raise BadPicture(f"is none of {', '.join(_FORMATS)}. Save it as one of those") from error
    except Exception as error:  # Each decoder fails in its own way.
        raise BadPicture(f"cannot be read ({first_line(error)}). Save it again") from error


def _mark(image: Any) -> str:
    return f"<image {hashlib.sha256(f'{image.size}'.encode() + image.tobytes()).hexdigest()[:16]}>"
