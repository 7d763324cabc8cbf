"""Standing in for the copies of its inputs, which a run of an earlier release did not keep."""

from __future__ import annotations

import contextlib
import json

import xxhash

from packtrain.checkpoint.model_folder import write_files
from packtrain.errors import InputError
from packtrain.model.cache import atomic_cache_folder, folder_of_a_copy
from packtrain.model.files import local_folder
from packtrain.model.kept_inputs import KeptInput
from packtrain.runs.folder import RunFolder
from packtrain.runs.upgrades.defaults import about_the_run
from packtrain.storage.location import is_temporary


def restore_small_files(folder: RunFolder, input_: KeptInput, revision: str | None) -> str | None:
    """Make a config and a tokenizer that are gone available again, and return the revision that they then have.

    Unless the run added tokens, its checkpoint's config and its tokenizer for exports are as good as the originals.
    """
    with contextlib.suppress(InputError):
        local_folder(input_.key, input_.name, revision, input_.part)
        return revision
    about = about_the_run(folder)
    if not about or about["identity"].get("model.add_tokens"):
        return revision
    files = {name: (folder.tokenizer / name).read() for name in folder.tokenizer.names() if not is_temporary(name)}
    files["config.json"] = json.dumps(about["config"]).encode()
    revision = revision or xxhash.xxh3_64_hexdigest(b"".join(name.encode() + files[name] for name in sorted(files)))
    with atomic_cache_folder(folder_of_a_copy("files", revision)) as draft:
        write_files(files, draft)
    return revision
