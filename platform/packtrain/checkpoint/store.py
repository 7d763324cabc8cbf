"""A run's checkpoints. One exists once its manifest does, and that is written last."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import xxhash

from packtrain.checkpoint.about import About
from packtrain.checkpoint.digest import whole_digest
from packtrain.checkpoint.state import DamagedState, Piece, Progress, SavedState, Shard, files_of_shard
from packtrain.checkpoint.upgrades import upgraded_manifest
from packtrain.errors import InputError
from packtrain.storage.location import Location, is_temporary
from packtrain_models.boxes import Box
from packtrain_models.parameters import ParameterTable, SavedTensor, saved_tensors
from packtrain_models.stored_table import table_from_json, table_to_json

FORMAT_VERSION = 6  # `upgrades.py` describes the earlier ones
MANIFEST = "manifest.json"
_SET_ASIDE = "manifest.damaged.json"
_UNFINISHED = "unfinished-"  # with an attempt's name: it lies in a folder from before that attempt's first shard
# Begins a rescuer's attempt. It leaves no mark, since it may finish a shard after a new driver has cleared the folder.
RESCUE_ATTEMPT = "rescue-"
_REMOVING = "removing"
_ROLLED_BACK = "manifest.rolled-back-"  # with the rollback's number; the shards that it names stay beside it


@dataclass(frozen=True)
class StoredCheckpoint:
    """A committed checkpoint in today's format, whichever release wrote it."""

    state: SavedState
    about: About
    parameters: ParameterTable
    # What the manifest itself says, if `about` has been upgraded from that.
    stored_about: Mapping[str, Any] | None = field(default=None, compare=False)

    @property
    def iteration(self) -> int:
        return self.state.progress.iteration

    @property
    def state_digest(self) -> str | None:
        """The digest of an exact run's state, which is the same at any layout."""
        return _state_digest(self.state.shards)

    @property
    def digest(self) -> str:
        """A hash of every stored value. Recipes pin checkpoints by it, so no upgrade may change it."""
        checksums = [shard.checksum or [piece.checksums for piece in shard.pieces] for shard in self.state.shards]
        about = self.about if self.stored_about is None else self.stored_about
        return _checksum({"pieces": checksums, "about": about})


def _state_digest(shards: Sequence[Shard]) -> str | None:
    terms = [shard.digest for shard in shards if shard.digest is not None]
    return whole_digest(terms) if terms else None


def _files(stored_shard: dict[str, Any]) -> dict[str, int]:
    return files_of_shard(stored_shard["location"], stored_shard["size"], stored_shard.get("part_bytes"))


def shard_to_json(shard: Shard) -> dict[str, Any]:
    return vars(shard) | {"pieces": [(each.name, each.box, each.offset, each.layers) for each in shard.pieces]}


def shard_from_json(stored: dict[str, Any], saved: Mapping[str, SavedTensor]) -> Shard:
    pieces = (Piece(name, Box(*box), offset, saved[name].kinds, *rest) for name, box, offset, *rest in stored["pieces"])
    return replace(Shard(**stored), pieces=tuple(pieces))


def _is_from_a_rescue(name: str) -> bool:
    return f"-{RESCUE_ATTEMPT}" in name


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


@dataclass(frozen=True)
class CheckpointStore:
    root: Location

    def folder(self, iteration: int) -> Location:
        return self.root / f"iteration-{iteration:08d}"

    def shard_file(self, iteration: int, rank: int, attempt: str) -> Location:
        """Return the file for a rank's shard.

        `attempt` keeps a rank that was given up for lost from overwriting its successor's file.
        """
        return self.folder(iteration) / f"rank-{rank:05d}-{attempt}.safetensors"

    def _folders(self) -> list[int]:
        return [int(found[1]) for name in self.root.names() if (found := re.fullmatch(r"iteration-(\d{8,})", name))]

    def _has(self, iteration: int, name: str) -> bool:
        return (self.folder(iteration) / name).size() is not None

    def iterations(self) -> list[int]:
        """Return the iterations of the committed checkpoints, oldest first."""
        return sorted(iteration for iteration in self._folders() if self._has(iteration, MANIFEST))

    def begin(self, iteration: int, attempt: str) -> None:
        """Mark an attempt as begun, before any shard of it is written.

        Files are only ever removed as unfinished if this mark has vouched for them.
        """
        (self.folder(iteration) / f"{_UNFINISHED}{attempt}").write(b"")

    def commit(
        self, progress: Progress, shards: Sequence[Shard], about: About, parameters: ParameterTable
    ) -> StoredCheckpoint:
        folder = self.folder(progress.iteration)
        content = {
            "progress": asdict(progress),
            "digest": _state_digest(shards),
            "about": about,
            "parameters": table_to_json(parameters),
            "shards": [shard_to_json(shard) for shard in shards],
        }
        manifest = {"version": FORMAT_VERSION, "checksum": _checksum(content), **content}
        (folder / MANIFEST).write(json.dumps(manifest).encode())
        named = {name for shard in shards for name in shard.files}
        self._remove_attempts(progress.iteration, spared=named)
        self._remove_rescued(progress.iteration, spared=named)
        return StoredCheckpoint(SavedState(progress, tuple(shards), str(folder)), about, parameters)

    def prune(self, newest: int, kept: Collection[int]) -> None:
        """Remove the checkpoints before `newest` that are not in `kept`.

        A damaged one stays unless it is older than all of `kept`.
        """
        for iteration in self._folders():
            if iteration < newest and iteration not in kept:
                names = self.folder(iteration).names()
                if MANIFEST in names or _REMOVING in names or (_SET_ASIDE in names and iteration < min(kept)):
                    self._remove(iteration)
                elif _SET_ASIDE not in names:
                    self._remove_rescued(iteration)
                    self._remove_attempts(iteration)

    def _remove(self, iteration: int) -> None:
        """Remove a checkpoint, in an order that leaves a half-removed one looking neither whole nor lost."""
        folder = self.folder(iteration)
        spared = self._rolled_back(iteration)
        (folder / _REMOVING).write(b"")
        for name in sorted(set(folder.names()) - {_REMOVING} - spared, key=lambda name: name != MANIFEST):
            (folder / name).remove()
        (folder / _REMOVING if spared else folder).remove()

    def roll_back(self, iteration: int, number: int) -> None:
        """Stop counting the checkpoints after this one. Their files stay where they are, since an object store could
        move them only by copying."""
        for later in reversed(self.iterations()):
            if later > iteration:
                self._remove_attempts(later, spared=self._named_by(self.folder(later) / MANIFEST))
                (self.folder(later) / MANIFEST).copy_to(self.folder(later) / f"{_ROLLED_BACK}{number}.json")
                (self.folder(later) / MANIFEST).remove()

    def _rolled_back(self, iteration: int) -> set[str]:
        """Return the files in this iteration's folder that belong to checkpoints which a rollback set aside."""
        folder = self.folder(iteration)
        manifests = {name for name in folder.names() if name.startswith(_ROLLED_BACK) and not is_temporary(name)}
        return manifests.union(*(self._named_by(folder / name) for name in manifests))

    @staticmethod
    def _named_by(manifest: Location) -> set[str]:
        """Return the files that a manifest names. If it cannot be read, any shard beside it may be one of them."""
        try:
            return {name for shard in manifest.read_json()["shards"] for name in _files(shard)}
        except (ValueError, TypeError, KeyError):
            return {name for name in manifest.parent.names() if name.endswith(".safetensors")}

    def _remove_attempts(self, iteration: int, spared: Collection[str] = ()) -> bool:
        """Remove the files of the writes that began in this iteration's folder, and the folder if that empties it.

        Return False if there were no such writes.
        """
        folder = self.folder(iteration)
        names = folder.names()
        markers = [name for name in names if name.startswith(_UNFINISHED)]
        endings = tuple(f"-{marker.removeprefix(_UNFINISHED)}.safetensors" for marker in markers)
        written = [name for name in names if is_temporary(name) or (name.endswith(endings) and name not in spared)]
        for name in (*written, *markers):
            (folder / name).remove()
        if len(written) + len(markers) == len(names):
            folder.remove()
        return bool(markers)

    def _remove_rescued(self, iteration: int, spared: Collection[str] = ()) -> None:
        """Remove the rescuers' files in this iteration's folder, except those that are spared or were rolled back."""
        folder = self.folder(iteration)
        if rescued := set(filter(_is_from_a_rescue, folder.names())).difference(spared):
            for name in rescued - self._rolled_back(iteration):
                (folder / name).remove()

    def remove_unused_rescues(self, committed: Collection[int]) -> None:
        """Remove what rescuers wrote for iterations that never became checkpoints. `committed` holds those that did."""
        for iteration in set(self._without_manifest()).difference(committed):
            self._remove_rescued(iteration)
            if not self.folder(iteration).names():
                with contextlib.suppress(OSError):  # a rescuer that is late may be adding a file
                    self.folder(iteration).remove()

    def _without_manifest(self) -> list[int]:
        return [n for n in self._folders() if not self._has(n, MANIFEST) and not self._has(n, _SET_ASIDE)]

    def remove_unfinished(self) -> list[int]:
        """Free the space of writes that are known never to have finished. Call this only while no rank is writing."""
        return [iteration for iteration in self._without_manifest() if self._remove_attempts(iteration)]

    def unexplained(self, with_rescued: bool = False) -> list[int]:
        """Return the iterations whose folders have shards, but no manifest and no sign of a write or a removal.

        A rescuer's shards count only `with_rescued`.
        """
        names = {n: set(self.folder(n).names()) - self._rolled_back(n) for n in self._without_manifest()}
        names = {n: {name for name in held if with_rescued or not _is_from_a_rescue(name)} for n, held in names.items()}
        signs = (_UNFINISHED, _REMOVING)
        return [n for n, held in names.items() if held and not any(name.startswith(signs) for name in held)]

    def set_aside(self, iteration: int) -> None:
        """Stop counting a damaged checkpoint, but keep its files for a person to look at."""
        folder = self.folder(iteration)
        if self._has(iteration, MANIFEST):
            (folder / MANIFEST).copy_to(folder / _SET_ASIDE)
        (folder / MANIFEST).remove()

    def with_digest(self, iteration: int, digest: str) -> StoredCheckpoint | None:
        """Find the checkpoint of this iteration that has this digest, even if a rollback has set it aside."""
        for name in self.folder(iteration).names():
            if name == MANIFEST or (name.startswith(_ROLLED_BACK) and not is_temporary(name)):
                with contextlib.suppress(DamagedState):
                    checkpoint = self.open(iteration, name)
                    if checkpoint.digest == digest:
                        return checkpoint
        return None

    def open(self, iteration: int, manifest: str = MANIFEST) -> StoredCheckpoint:
        """Read and upgrade a manifest, and check the files' sizes. Each piece's checksum is checked when it is read."""
        folder = self.folder(iteration)
        try:
            content = dict((folder / manifest).read_json())
            version = int(content.pop("version"))
            checksum = content.pop("checksum")
        except (ValueError, TypeError, KeyError):
            raise DamagedState(f"{MANIFEST} cannot be read") from None
        if version > FORMAT_VERSION:
            raise InputError(f"{folder} has format {version}, and this Packtrain reads {FORMAT_VERSION}; upgrade it")
        if checksum != _checksum(content):
            raise DamagedState(f"{MANIFEST} fails its checksum")
        stored_about = content["about"]
        content = upgraded_manifest(content, version)
        table = table_from_json(content["parameters"])
        saved = saved_tensors(table)
        shards = []
        sizes = folder.sizes()
        for shard in content["shards"]:
            for name, size in _files(shard).items():
                if sizes.get(name) != size:
                    raise DamagedState(f"{name} is missing or cut short")
            shards.append(shard_from_json(shard, saved))
        state = SavedState(Progress.from_json(content["progress"]), tuple(shards), str(folder))
        return StoredCheckpoint(state, content["about"], table, stored_about)

    def newest_first(self, damaged: Callable[[int, str], None]) -> Iterator[StoredCheckpoint]:
        """Yield the checkpoints from the newest to the oldest, and report each damaged one to `damaged`.

        A live run may prune one after it was listed. That one is not damaged, and there is a newer one.
        """
        left = self.iterations()
        seen = set[int]()
        while left:
            iteration = left.pop()
            seen.add(iteration)
            try:
                yield self.open(iteration)
            except DamagedState as error:
                if self._has(iteration, MANIFEST):
                    damaged(iteration, str(error))
                else:
                    left = [each for each in self.iterations() if each not in seen]
