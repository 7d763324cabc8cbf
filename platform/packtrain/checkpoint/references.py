"""`RUN`, `RUN@N` and `RUN@best`: a run's newest checkpoint, that of an iteration, and its best in validation."""

from __future__ import annotations

import math
import os
import shlex
import warnings
from dataclasses import dataclass

from packtrain.checkpoint.retention import CheckpointScore, best_of
from packtrain.checkpoint.state import DamagedState
from packtrain.checkpoint.store import CheckpointStore, StoredCheckpoint
from packtrain.checkpoint.upgrades import recorded_validation_losses
from packtrain.errors import InputError
from packtrain.recipe.paths import split_checkpoint
from packtrain.storage.location import Location

_MOST_LISTED = 40


def warn_of_damage(iteration: int, problem: str) -> None:
    warnings.warn(f"the checkpoint of iteration {iteration} is damaged ({problem}) and is passed over", stacklevel=2)


def is_run(text: str) -> bool:
    """Return whether the text names a run, rather than a Hugging Face folder or a hub id."""
    name, which = split_checkpoint(text)
    return bool(which) or "://" in name or os.path.isfile(os.path.join(os.path.expanduser(name), "run.json"))


@dataclass(frozen=True)
class Reference:
    run: Location
    which: int | str | None = None  # an iteration, "best", or None for the newest

    @classmethod
    def of(cls, text: str | os.PathLike[str]) -> Reference:
        name, ending = split_checkpoint(os.fspath(text))
        return cls(Location.of(name), int(ending[1:]) if ending[1:].isdecimal() else ending[1:] or None)

    def __str__(self) -> str:
        return str(self.run) if self.which is None else f"{self.run}@{self.which}"

    @property
    def store(self) -> CheckpointStore:
        return CheckpointStore(self.run / "checkpoints")

    def open(self, revision: str | None = None) -> StoredCheckpoint:
        """Open the checkpoint that this reference names.

        `revision` is the digest of the checkpoint that is meant, since a run may train an iteration again.
        """
        try:
            if not revision or not isinstance(self.which, int):
                return self._open()
            if checkpoint := self.store.with_digest(self.which, revision):
                return checkpoint
            self._open()
            raise InputError(
                f"{self} is no longer the checkpoint that this recipe was pinned to ({revision}), since that run was "
                "trained again. Restore the earlier one, or set the revision to null to take today's"
            )
        except DamagedState as error:
            raise InputError(f"{self} is damaged ({error}). {self._existing()}") from None
        except OSError as error:
            raise InputError(f"{self.run} cannot be read ({error}); check the path and its access") from None

    def _open(self) -> StoredCheckpoint:
        if self.which is None:
            if checkpoint := next(self.store.newest_first(warn_of_damage), None):
                return checkpoint
        elif self.which == "best":
            scores = self._rankings()
            self._refuse_a_best_that_is_gone(scores)
            if best := best_of(scores):
                return self.store.open(best)
            if self.store.iterations():
                raise InputError(
                    f"{self}: no checkpoint has a validation loss; train with data.validation, or name a task in "
                    f"checkpoint.best_by. {self._existing()}"
                )
        elif self.which in self.store.iterations():
            return self.store.open(int(self.which))
        elif self.store.iterations():
            raise InputError(f"{self.run} has no checkpoint of iteration {self.which}. {self._existing()}")
        if (self.run / "run.json").size() is None:
            raise InputError(f"{self.run} is not a run folder: it has no run.json; give the recipe's run.dir")
        raise self.lacks_a_checkpoint()

    def lacks_a_checkpoint(self) -> InputError:
        command = f"packtrain train {shlex.quote(str(self.run))}"
        has_steps = any(name.startswith("steps-v") for name in self.run.names())
        fix = f"`{command}` writes one from its stored steps" if has_steps else "let the run save one first"
        return InputError(f"{self.run} has no whole checkpoint; {fix}")

    def _existing(self) -> str:
        found = self.store.iterations()
        earlier = f"{len(found) - _MOST_LISTED} earlier ones and " if len(found) > _MOST_LISTED else ""
        listed = ", ".join(map(str, found[-_MOST_LISTED:]))
        return f"The run has {earlier}the checkpoints of iterations {listed}; checkpoint.keep_every keeps more"

    def _refuse_a_best_that_is_gone(self, scores: dict[int, CheckpointScore]) -> None:
        """Refuse `RUN@best` if the checkpoint of the best validation was not kept.

        The newest checkpoint knows the best score of all validations, whether their checkpoints were kept or not.
        """
        newest = next(self.store.newest_first(lambda *_: None), None)
        if newest is None or not (progress := newest.state.progress).best_iteration or not progress.best_losses:
            return
        comparable = (score.value for score in scores.values() if score.scored_on in (None, progress.scored_on))
        if min(comparable, default=math.inf) > progress.best_losses[0]:
            raise InputError(
                f"{self}: the best validation was at iteration {progress.best_iteration}, whose checkpoint was not "
                f"kept (see checkpoint.keep_best); name another as {self.run}@N. {self._existing()}"
            )

    def _rankings(self) -> dict[int, CheckpointScore]:
        losses = dict[int, CheckpointScore | None]()
        earlier = set[int]()
        best_by = None
        for each in self.store.newest_first(warn_of_damage):
            best_by = best_by if losses else each.state.progress.best_by
            losses[each.iteration] = CheckpointScore.of(each.state.progress, best_by)
            if "history" not in each.about:
                earlier.add(each.iteration)
        if not best_by:
            losses |= {
                number: CheckpointScore(loss) for number, loss in recorded_validation_losses(self.run, earlier).items()
            }
        return {iteration: loss for iteration, loss in losses.items() if loss is not None}
