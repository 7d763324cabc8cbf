"""From a run to a Hugging Face folder."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from packtrain.checkpoint.export import DTYPES
from packtrain.checkpoint.references import Reference, warn_of_damage
from packtrain.checkpoint.state import DamagedState
from packtrain.checkpoint.store import StoredCheckpoint
from packtrain.errors import InputError, RunError
from packtrain.model.exported import export_model, stored_recipe_of
from packtrain.model.exported_adapter import write_base_if_peft_cannot_find_it
from packtrain.runs.folder import RunFolder
from packtrain.runs.model_card import FILE, model_card
from packtrain.text.progress import Task

_DRAFT = ".packtrain-draft"
_MOST_PRUNED = 5  # checkpoints that a live run may remove from under one export


def export_run(
    reference: Reference, out: Path, precision: str | None, adapter: bool = False, original_base: bool = False
) -> int:
    """Export a run's checkpoint to `out`, and return its iteration. `out` is filled whole or left as it was."""
    refuse_a_bad_target(out, precision)
    damaged: set[int] = set()
    pruned = 0
    try:
        while checkpoint := _next_to_try(reference, damaged):
            try:
                _export(checkpoint, reference, out, precision, adapter, original_base)
                return checkpoint.iteration
            except DamagedState as error:
                if checkpoint.iteration in reference.store.iterations():
                    warn_of_damage(checkpoint.iteration, str(error))
                    damaged.add(checkpoint.iteration)
                elif (pruned := pruned + 1) == _MOST_PRUNED:
                    raise RunError(
                        f"{reference.run} removes its checkpoints faster than one can be exported; export one that "
                        "checkpoint.keep_every keeps, or stop the run first"
                    ) from None
    except OSError as error:
        raise RunError(f"{out} could not be written: {error.strerror or error}") from error
    raise reference.lacks_a_checkpoint()


def refuse_a_bad_target(out: Path, precision: str | None) -> None:
    if precision not in (None, *DTYPES):
        raise InputError(f"the precision {precision} is unknown; use one of {', '.join(DTYPES)}")
    if out.exists() and (not out.is_dir() or set(os.listdir(out)) - {_DRAFT, "lost+found"}):
        raise InputError(f"{out} exists and is not empty; name a new folder")


def _next_to_try(reference: Reference, damaged: set[int]) -> StoredCheckpoint | None:
    candidates = reference.store.newest_first(warn_of_damage) if reference.which is None else [reference.open()]
    return next((each for each in candidates if each.iteration not in damaged), None)


def _export(
    checkpoint: StoredCheckpoint,
    reference: Reference,
    out: Path,
    precision: str | None,
    adapter: bool,
    original_base: bool,
) -> None:
    if original_base and (adapter or not any(spec.quantization for spec in checkpoint.parameters.values())):
        reason = "an adapter holds no base" if adapter else f"{reference.run} has no quantised weights"
        raise InputError(f"--original-base is for merging a quantised run, and {reason}; leave it out")
    with Task(f"exporting {reference.run}"), atomic_output_folder(out) as draft:
        export_model(checkpoint, reference.run, draft, precision, "adapter" if adapter else "weights", original_base)
        if adapter:
            write_base_if_peft_cannot_find_it(checkpoint, reference.run, draft, out)
        card = model_card(checkpoint, stored_recipe_of(checkpoint, reference.run), RunFolder(reference.run), adapter)
        (draft / FILE).write_text(card, "utf-8")


@contextlib.contextmanager
def atomic_output_folder(out: Path) -> Iterator[Path]:
    """Yield a draft folder whose files move into `out` if the block succeeds.

    The draft lies inside `out`, which may be a mount point, so that its files need only be renamed.
    """
    made = [folder for folder in (out, *out.parents) if not folder.exists()]
    draft = out / _DRAFT
    moved = list[Path]()
    shutil.rmtree(draft, ignore_errors=True)  # of an export that was killed
    try:
        draft.mkdir(parents=True)
        yield draft
        for name in sorted(os.listdir(draft), key=lambda name: name in ("config.json", "adapter_config.json")):
            moved.append((draft / name).rename(out / name))
        draft.rmdir()
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        with contextlib.suppress(OSError):
            for path in moved:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            for folder in made:
                folder.rmdir()
        raise
