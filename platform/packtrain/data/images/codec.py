"""From the marks in a rendered conversation to the tokens that the model's processor gives each image."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from packtrain.data.images.decoding import BadImage
from packtrain.data.images.marks import MARK, StoredImage
from packtrain.model.vision import ProcessorFiles
from packtrain_models.errors import ModelError
from packtrain_models.image_marks import FEWEST_TOKENS, marked_ids

Spans = list[tuple[int, int]]  # ranges of characters


class ExpandedText(NamedTuple):
    text: str
    spans: Spans
    ids: np.ndarray  # the marked ids that are to replace the text's placeholders, in order


@dataclass(frozen=True)
class ImageCodec:
    """The part of a `Codec` that knows the model's images. The processor is loaded only where an image is met."""

    files: ProcessorFiles
    most_pixels: int

    def with_marks(self, text: str, spans: Spans, images: Sequence[StoredImage], least: int) -> tuple[str, Spans]:
        """Put the marks of `images` back where the chat template has written the model's marker.

        The text may end before the last images, but must hold the first `least`.
        """
        marker = self.files.processor.marker
        if not least <= (count := text.count(marker)) <= len(images):
            raise BadImage(
                f"the chat template writes {marker} {count} times for {len(images)} images; remove that token from "
                "the messages, or set data.chat_template to one that keeps every image"
            )
        marks = (image.mark for image in images)
        return _substituted(re.compile(re.escape(marker)), lambda _: next(marks), text, spans)

    def expanded(self, text: str, spans: Spans) -> ExpandedText:
        """Replace each mark with the text that the processor writes for an image of that size."""
        ids = [np.zeros(0, np.uint32)]

        def expansion(found: re.Match[str]) -> str:
            image = StoredImage.of(found)
            written, count = _expansion(self.files, image.width, image.height)
            ids.append(marked_ids(image.key, count))
            return written

        return ExpandedText(*_substituted(MARK, expansion, text, spans), np.concatenate(ids))

    def marked(self, ids: np.ndarray, of_the_images: np.ndarray) -> np.ndarray:
        """Return the tokenised text with the images' marked ids in the place of its placeholders."""
        places = np.flatnonzero(ids == self.files.processor.placeholder)
        if len(places) != len(of_the_images):
            raise BadImage("a message holds the token that stands for a part of an image; remove it")
        ids = ids.copy()
        ids[places] = of_the_images
        return ids


@functools.lru_cache(maxsize=4096)
def _expansion(files: ProcessorFiles, width: int, height: int) -> tuple[str, int]:
    from PIL import Image

    try:
        written, count = files.processor.expansion(Image.new("RGB", (width, height), "white"))
    except ModelError as error:
        raise BadImage(f"an image has {width} x {height} pixels, and {error}; resize it") from None
    if count < FEWEST_TOKENS:
        raise BadImage(f"an image of {width} x {height} pixels gives fewer than {FEWEST_TOKENS} tokens; enlarge it")
    return written, count


def _substituted(
    pattern: re.Pattern[str], new: Callable[[re.Match[str]], str], text: str, spans: Spans
) -> tuple[str, Spans]:
    """Do as `pattern.sub` does, and move the spans along with the text."""
    ends: list[int] = []
    shifts = [0]

    def noted(found: re.Match[str]) -> str:
        written = new(found)
        ends.append(found.end())
        shifts.append(shifts[-1] + len(written) - len(found[0]))
        return written

    text = pattern.sub(noted, text)
    return text, [(a + shifts[bisect.bisect(ends, a)], b + shifts[bisect.bisect(ends, b)]) for a, b in spans]
