"""What `--gpu` names: one kind of card, or for `plan` the several kinds of a mixed cluster."""

from __future__ import annotations

import re

from packtrain.errors import InputError
from packtrain.layout.gpus import Gpu, find_gpu, named_gpu


def one_gpu(name: str) -> Gpu:
    """Return the card of this name. Refuses a name in which there are several."""
    words = re.split(r"[^A-Za-z0-9]+", re.sub(r"(?i)RTX\W*", "RTX", name))
    if len(kinds := dict.fromkeys(found.name for word in words if (found := find_gpu(word)))) > 1:
        raise InputError(f"--gpu {name} names {' and '.join(kinds)}; name one, or for `plan` separate them with commas")
    return named_gpu(name)
