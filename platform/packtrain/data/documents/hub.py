"""Datasets on the Hugging Face hub, held to one commit."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from packtrain.recipe.data import Source
from packtrain.text.progress import bar_hidden


def _is_a_commit(revision: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))


def pinned_revision(source: Source, earlier: list[Source]) -> str | None:
    """Return the commit that a hub source is held to: that of the run's earlier start, or else today's.

    `earlier` holds the sources of that start. Where the hub gives no answer, the revision stays as the recipe has it,
    and loading the dataset reports the cause.
    """
    if _is_a_commit(source.revision) or not source.hub or os.path.isdir(source.hub):
        return source.revision
    same = [each for each in earlier if each.hub == source.hub and _is_a_commit(each.revision)]
    if same:
        return max(same, key=lambda each: (each.config == source.config, each.split == source.split)).revision
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            source.hub, repo_type="dataset", revision=source.revision, allow_patterns="README.md"
        )
    except Exception:  # the hub's client has no common base class for network, access and name errors
        return source.revision
    return Path(folder).name


def load_from_hub(source: Source, split: str | None) -> Any:
    """Load the dataset at the source's revision.

    Without a connection, `datasets` serves whichever commit it cached last, in a folder that is named after it.
    """
    import datasets

    with bar_hidden():  # `datasets` draws bars of its own
        dataset = datasets.load_dataset(source.hub, source.config, split=split, revision=source.revision)
    served = {Path(file["filename"]).parent.name for file in dataset.cache_files}
    if _is_a_commit(source.revision) and (other := next(filter(_is_a_commit, served - {source.revision}), None)):
        raise ConnectionError(
            f"the hub cannot be reached, and this machine's latest copy is of the commit {other}, not "
            f"{source.revision}; connect it, or set the source's revision to that commit"
        )
    return dataset
