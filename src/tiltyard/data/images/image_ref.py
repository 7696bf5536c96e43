"""A reference to an image, which is identified by its pixels as a viewer would show them.

A dataset's pixels would not fit in memory, so an `ImageRef` keeps only their hash and where they came from, and decodes
the image again when it is needed. Two files that look the same are the same image.
"""

import base64
import hashlib
import io
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from tiltyard.core.errors import TiltyardError, first_line, require

MAX_BYTES = 2**26
MAX_PIXELS = 2**26
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels or {MAX_BYTES:,} bytes. Make it smaller"
# Pillow reads other formats too, one of them by starting Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_EXIF_ORIENTATION = 0x0112
_ALREADY_UPRIGHT = 1
_STRIP_PIXELS = 2**20
# A level out of 255. If the brightest pixel is below it, different images become the same in 8 bits.
_NEARLY_BLACK = 4
_NEGATIVE_IDS = 2**31 - 1

# Every image that something still refers to, by its token id.
_live_images: "WeakValueDictionary[int, ImageRef]" = WeakValueDictionary()
_live_images_lock = threading.Lock()


class BadImage(ValueError):
    """Why an image cannot be used, and the remedy. It completes "the image ..."."""


class ImageRef(str):
    """An image. As a string it is a tag such as `<image 0123456789abcdef>`, which holds a hash of its pixels.

    The tag stands for the image in a message's content, so whatever hashes a prompt tells images apart.
    """

    source: Path | bytes
    size: tuple[int, int]
    """Its width and height, in pixels."""
    token: int
    """The negative id of every one of its tokens. So trees and caches share an image, and never mix two."""

    @classmethod
    def read(cls, source: Path | bytes) -> "ImageRef":
        """Return the reference to the image in a file or in bytes. Raises `BadImage` if it cannot be used."""
        pixels = _decode(source)
        tag = _tag_of(pixels)
        with _live_images_lock:
            token = _token_for(tag)
            image = _live_images.setdefault(token, cls(tag))
            image.source = source
            image.size = pixels.size
            image.token = token
        return image

    @classmethod
    def of(cls, token: int) -> "ImageRef":
        """Return the image that has this token id."""
        return _live_images[token]

    def open(self) -> Any:
        """Return the pixels, as an RGB image of Pillow's. Raises if its file no longer holds the same image."""
        with suppress(BadImage):
            pixels = _decode(self.source)
            if _tag_of(pixels) == self:
                return pixels
        raise TiltyardError(f"The image {self.source!s} has changed since it was read. Repeat the command.")

    def as_url(self, longest: int | None = None) -> str:
        """Return a data: URL of the exact pixels, or of a JPEG thumbnail with no side over `longest` pixels."""
        pixels = self.open()
        kind = "png"
        if longest:
            pixels.thumbnail((longest, longest))
            kind = "jpeg"
        return data_url(as_bytes(pixels, kind), kind)

    def __deepcopy__(self, _: Any) -> Self:
        """Return this same object, since its token id is valid only while it lives."""
        return self


def any_images() -> bool:
    """Return whether this process holds any image."""
    return bool(_live_images)


def as_bytes(image: Any, kind: str) -> bytes:
    """Return a Pillow image as the bytes of a file in the format `kind`, such as "png"."""
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return buffer.getvalue()


def data_url(content: bytes, kind: str) -> str:
    """Return the data: URL of an image file's bytes."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def as_displayed(image: Any) -> Any:
    """Return a Pillow image as a viewer shows it: upright, in 8-bit sRGB, and on white where it is transparent."""
    from PIL import Image, ImageCms, ImageOps

    if image.width * image.height > MAX_PIXELS:
        raise BadImage(_TOO_LARGE)
    image.load()
    # For an upright image, this would only make a copy.
    if image.getexif().get(_EXIF_ORIENTATION, _ALREADY_UPRIGHT) != _ALREADY_UPRIGHT:
        image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None

    icc_profile = image.info.get("icc_profile")
    if icc_profile:
        with suppress(ImageCms.PyCMSError, OSError):  # Viewers also pass over a profile that does not fit.
            image_profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
            image = ImageCms.profileToProfile(image, image_profile, ImageCms.createProfile("sRGB"), outputMode="RGB")

    displayed = Image.new("RGB", image.size, "white")
    for box in _strips(image):
        strip = image.crop(box).convert("RGBA" if alpha else "RGB").convert("RGB")
        displayed.paste(strip, box, mask=alpha.crop(box) if alpha else None)
    return displayed


def _to_8_bits(image: Any) -> Any:
    """Scale a grey image of floats, or of 16 or 32 bits, which Pillow would clip to the range 0 to 255.

    Such a file does not say which value is white, so the least usual one that is high enough is taken. The image is
    never stretched to its own range, which would make a dark image and a bright one the same.
    """
    from PIL import Image

    values = np.asarray(image)
    lowest = float(values.min())
    highest = float(values.max())
    usual_whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((candidate for candidate in usual_whites if highest <= candidate), None)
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
    height = max(_STRIP_PIXELS // max(image.width, 1), 1)
    return [(0, top, image.width, min(top + height, image.height)) for top in range(0, image.height, height)]


def _decode(source: Path | bytes) -> Any:
    """Return the image in a file or in bytes, as a viewer shows it. Every failure is raised as `BadImage`."""
    pillow = require("PIL.Image", "vision")
    try:
        if isinstance(source, Path) and not source.is_file():
            raise BadImage("does not exist. Give a path from the working folder, or from the data's own")
        byte_count = source.stat().st_size if isinstance(source, Path) else len(source)
        if byte_count > MAX_BYTES:
            raise BadImage(_TOO_LARGE)
        file = source if isinstance(source, Path) else io.BytesIO(source)
        with warnings.catch_warnings(action="ignore"), pillow.open(file, formats=_FORMATS) as image:
            return as_displayed(image)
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


def _tag_of(image: Any) -> str:
    """Return the tag that stands for a Pillow image, which holds a hash of its size and pixels."""
    pixel_hash = hashlib.sha256(f"{image.size}".encode())
    for box in _strips(image):
        pixel_hash.update(image.crop(box).tobytes())
    return f"<image {pixel_hash.hexdigest()[:16]}>"


def _token_for(tag: str) -> int:
    """Return a negative 32-bit id for a tag. It comes from the tag's hash, and skips any that another image has."""
    number = int(tag.removesuffix(">")[-8:], 16)
    while True:
        token = -1 - number % _NEGATIVE_IDS
        if _live_images.get(token, tag) == tag:
            return token
        number += 1
