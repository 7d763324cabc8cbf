"""From a run to a Hugging Face folder."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from packtrain.checkpoint.export import DTYPES
from packtrain.checkpoint.references import Reference, pass_over
from packtrain.checkpoint.state import DamagedState
from packtrain.errors import InputError, RunError
from packtrain.model_files import export_model


def export_run(reference: Reference, out: Path, precision: str | None, adapter: bool = False) -> int:
    """Returns the iteration that was exported. `out` appears whole or not at all."""
    if precision not in (None, *DTYPES):
        raise InputError(f"the precision {precision} is unknown; use one of {', '.join(DTYPES)}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not empty; name a new folder")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        for checkpoint in reference.store.newest_first(pass_over) if reference.which is None else [reference.open()]:
            with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
                draft = Path(scratch) / "draft"
                draft.mkdir()
                try:
                    usual = "fp32" if adapter else checkpoint.about["precision"]
                    export_model(
                        checkpoint, reference.run, draft, precision or usual, "adapter" if adapter else "weights"
                    )
                except DamagedState as error:
                    pass_over(checkpoint.iteration, str(error))
                    continue
                if out.exists():  # it may be the current folder or a mount point
                    for name in sorted(os.listdir(draft), key=lambda name: name.endswith("config.json")):
                        shutil.move(draft / name, out / name)
                else:
                    draft.rename(out)
            return checkpoint.iteration
    except OSError as error:
        raise RunError(f"{out} could not be written: {error.strerror or error}") from error
    raise InputError(f"{reference} has no whole checkpoint to export; let the run save one first")
