"""Making use of a token cache that the first release wrote, so that nothing is tokenised again.

Its parts have no checksums, and each corpus lists its parts in its description. It cut a source's parts from all files
in one pass, where later releases cut them from each span of a file.
"""

from __future__ import annotations

import contextlib
import zipfile
from pathlib import Path

import numpy as np
import xxhash

from packtrain.data.cache.checksums import has_checksum, write_checksum
from packtrain.data.cache.files import DESCRIPTION, read_description


def add_missing_checksums(tokens_file: Path, summaries_file: Path) -> None:
    """Give a part without checksums its checksums, if its tokens match the hashes of its documents."""
    paths = tokens_file, summaries_file
    if not any(map(has_checksum, paths)) and _matches_its_summaries(tokens_file, summaries_file):
        for path in paths:
            write_checksum(path)


def _matches_its_summaries(tokens_file: Path, summaries_file: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(summaries_file) as stored:
        summaries = stored["summaries"]
        tokens = np.load(tokens_file).astype(np.uint32)
        documents = np.split(tokens, summaries["length"].cumsum()[:-1])
        return [xxhash.xxh3_64_intdigest(ids.data) for ids in documents] == summaries["hash"].tolist()
    return False


def keys_in_description(corpus: Path, kind: str = "parts") -> list[str]:
    """Return the keys of this kind that a corpus's description lists. A later release's description lists none."""
    return [key for key, _ in read_description(corpus).get(kind, ())]


def first_parts_cut_in_one_pass(root: Path) -> set[str]:
    """Return the key of the first part of each of the first release's corpora.

    A source that begins with such a part must be read in one pass again, which finds its other parts too.
    """
    corpora = (path.parent for path in root.glob(f"corpora/*/{DESCRIPTION}"))
    return {key for corpus in corpora for key in keys_in_description(corpus)[:1]}
