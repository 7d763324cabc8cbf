"""From what a record says of an image to its bytes, and from those to pixels."""

from __future__ import annotations

import base64
import binascii
import io
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from packtrain.storage.location import Location

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 64_000_000  # the default of `data.max_image_pixels`
_MOST_BYTES = 1 << 28
# Pillow knows further formats, some of which start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_KEYS = ("bytes", "image", "image_url", "url", "path", "base64")


class BadImage(Exception):
    """An image is missing, damaged or refused, or does not fit its record. The caller adds the file and the line."""


def content_of(value: Any) -> Any:
    """Take the path, the URL, the bytes or the Pillow image out of a typed part or a cell of `datasets`."""
    while isinstance(value, Mapping):
        key = next((key for key in _KEYS if value.get(key) not in (None, "", b"")), None)
        value = f"data:;base64,{value[key]}" if key == "base64" else value.get(key)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def file_of(content: Any, folder: Location) -> Location | None:
    """Return the file that an image's content names, or None if the record itself holds the image."""
    if not isinstance(content, str) or content.startswith("data:"):
        return None
    if re.match(r"\s*(https?|ftp)://", content, re.IGNORECASE):
        raise BadImage(
            f"the image {_shown(content)} is a web address, which is never fetched, since it may change or be gone; "
            "download the images, and give their paths"
        )
    if "://" in content or os.path.isabs(content):
        return Location.of(content)
    return Location.of(os.path.join(folder.path, content)) if folder.is_local else folder / content


def _shown(content: str) -> str:
    return repr(content.partition("?")[0][:200])  # a query may hold a credential


def bytes_of(content: Any, folder: Location) -> bytes:
    """Return an image as its file would hold it. A relative path starts from `folder`."""
    try:
        if file := file_of(content, folder):
            if (size := file.size()) is None:
                raise BadImage(
                    f"the image {_shown(file.path)} is missing; correct its path, or set the source's image_folder"
                )
            if size > _MOST_BYTES:
                raise BadImage(f"the image {_shown(file.path)} has over {_MOST_BYTES:,} bytes; make it smaller")
            return file.read()
        if isinstance(content, str):
            return base64.b64decode(content.partition(",")[2])
    except binascii.Error:
        raise BadImage("an image's data URL is not valid base64; encode the image again") from None
    except (OSError, ValueError) as error:
        raise BadImage(f"the image {_shown(content)} cannot be read ({error}); check the path and its access") from None
    if isinstance(content, bytes | bytearray):
        return bytes(content)
    if not hasattr(content, "getexif"):
        raise BadImage(f"an image is a {type(content).__name__}; give a path, bytes, a data URL or a Pillow image")
    _upright(content).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()


def _upright(image: Image) -> Image:
    from PIL import ImageOps

    return ImageOps.exif_transpose(image).convert("RGB")


def name_of(content: Any) -> str:
    """Return how a message calls this image."""
    return (
        f"the image {_shown(content)}" if isinstance(content, str) and not content.startswith("data:") else "an image"
    )


def check_size(size: tuple[int, int], most_pixels: int | None, name: str) -> None:
    if most_pixels and size[0] * size[1] > most_pixels:
        raise BadImage(
            f"{name} has {size[0]} x {size[1]} pixels, more than data.max_image_pixels, which is {most_pixels:,}; "
            "make it smaller, or raise that key"
        )


def decoded(data: bytes, most_pixels: int | None = None, name: str = "an image") -> Image:
    """Decode an image as Transformers' `load_image` does: turned upright by its EXIF tag, and in RGB.

    The size is checked from the header, before any pixel is decoded.
    """
    import PIL.Image

    try:
        with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            check_size(image.size, most_pixels, name)
            return _upright(image)
    except BadImage:
        raise
    except PIL.Image.DecompressionBombError as error:
        raise BadImage(f"{name} has too many pixels to decode ({str(error)[:80]}); make it smaller") from None
    except PIL.UnidentifiedImageError:
        raise BadImage(f"{name} is damaged, or in none of the formats {', '.join(_FORMATS)}; replace it") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise BadImage(f"{name} is damaged ({str(error)[:100]}); replace it") from None
