"""Telling the training, validation and test files of a folder apart, by the names that `datasets` knows them by."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from packtrain.data.documents.readers import WHOLE_FILES, suffix_of
from packtrain.errors import InputError

ALL = "all"
_TRAIN = "train"
_SPLIT_OF_A_WORD = {
    **dict.fromkeys(("train", "training"), _TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def is_trained_on(key: str) -> bool:
    """Return whether the source at this recipe key is for training, and not for validation or a task."""
    return key.startswith(("data.sources", "phases"))


def choose_split(key: str, origin: str, names: Sequence[str], split: str | None) -> list[str]:
    """Return the files of `split`. `names` are relative to the source's folder, or to where its glob begins.

    A file that is not named as held out belongs to `train`.
    """
    wanted = split and split.lower()
    if wanted == ALL:
        return list(names)
    words = _split_words(names)
    found = sorted(set(words.values()))
    if wanted is None and len(found) > 1:
        held_out = next(name for name, word in words.items() if word != _TRAIN)
        likely = _TRAIN if _TRAIN in found and is_trained_on(key) else words[held_out]
        raise InputError(
            f"{key}: {origin} holds the splits {', '.join(found)} ({held_out} is one of its files). Choose one, as in "
            f"{key}.split={likely}, or read every file with {key}.split={ALL}"
        )
    if wanted is None:
        return list(names)
    chosen = [name for name, word in words.items() if word == wanted]
    # `validation` also finds a file named `dev`, unless the folder has both.
    chosen = chosen or [name for name, word in words.items() if _SPLIT_OF_A_WORD[word] == _SPLIT_OF_A_WORD.get(wanted)]
    if not chosen:
        raise InputError(f"{key}: {origin} has no split {split}; set {key}.split to one of {', '.join(found)} or {ALL}")
    return chosen


def _split_words(names: Sequence[str]) -> dict[str, str]:
    """Return, for each file, the word in its path that names its split."""
    top_folders = {name.partition("/")[0].lower() for name in names if "/" in name}
    has_a_train_folder = any(_SPLIT_OF_A_WORD.get(folder) == _TRAIN for folder in top_folders)

    def word_of(name: str) -> str:
        parts = PurePosixPath(name.lower()).parts
        if suffix_of(name) in WHOLE_FILES:  # source code and its manual have many a test_x.py and dev/ that is no split
            parts = parts[:-1][:1] if has_a_train_folder else ()
        for part in reversed(parts):
            if words := [word for word in re.split(r"[-._ 0-9]+", part) if word in _SPLIT_OF_A_WORD]:
                return next((word for word in words if _SPLIT_OF_A_WORD[word] != _TRAIN), _TRAIN)
        return _TRAIN

    return {name: word_of(name) for name in names}
