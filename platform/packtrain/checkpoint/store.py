"""A run's checkpoints. One exists once its manifest does, and that is written last."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import xxhash

from packtrain.checkpoint.state import DamagedState, Piece, Progress, SavedState, Shard
from packtrain.errors import InputError
from packtrain.storage import Location
from packtrain_models.config import ModelConfig
from packtrain_models.parameters import ParameterTable, table_from_json, table_to_json
from packtrain_models.sharding import Box

FORMAT_VERSION = 2  # 1 had no parameter table
MANIFEST = "manifest.json"
_SET_ASIDE = "manifest.damaged.json"


@dataclass(frozen=True)
class Checkpoint:
    state: SavedState
    about: dict[str, Any]  # the model's config, the precision, and what decides the run's result
    parameters: ParameterTable

    @property
    def iteration(self) -> int:
        return self.state.progress.iteration


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


@dataclass(frozen=True)
class CheckpointStore:
    root: Location

    def folder(self, iteration: int) -> Location:
        return self.root / f"iteration-{iteration:08d}"

    def shard_file(self, iteration: int, rank: int, attempt: str) -> Location:
        """`attempt` keeps a rank that was given up for lost from overwriting its successor's file."""
        return self.folder(iteration) / f"rank-{rank:05d}-{attempt}.safetensors"

    def _folders(self) -> list[int]:
        return [int(found[1]) for name in self.root.names() if (found := re.fullmatch(r"iteration-(\d{8,})", name))]

    def _has(self, iteration: int, name: str) -> bool:
        return (self.folder(iteration) / name).size() is not None

    def iterations(self) -> list[int]:
        """Of the committed checkpoints, oldest first."""
        return sorted(iteration for iteration in self._folders() if self._has(iteration, MANIFEST))

    def commit(
        self, progress: Progress, shards: Sequence[Shard], about: dict[str, Any], parameters: ParameterTable, keep: int
    ) -> Checkpoint:
        folder = self.folder(progress.iteration)
        content = {
            "progress": asdict(progress),
            "about": about,
            "parameters": table_to_json(parameters),
            "shards": [
                vars(shard) | {"pieces": [(each.name, each.box, each.offset, each.checksums) for each in shard.pieces]}
                for shard in shards
            ],
        }
        manifest = {"version": FORMAT_VERSION, "checksum": _checksum(content), **content}
        (folder / MANIFEST).write(json.dumps(manifest).encode())
        for stray in set(folder.names()) - {MANIFEST, *(shard.location for shard in shards)}:
            (folder / stray).remove()
        kept = [iteration for iteration in self.iterations() if iteration <= progress.iteration][-keep:]
        for iteration in self._folders():
            evidence = iteration > kept[0] and self._has(iteration, _SET_ASIDE)
            if iteration < progress.iteration and iteration not in kept and not evidence:
                self._remove(iteration)
        return Checkpoint(SavedState(progress, tuple(shards), str(folder)), about, parameters)

    def _remove(self, iteration: int) -> None:
        (self.folder(iteration) / MANIFEST).remove()  # first, so that no half-removed checkpoint looks whole
        self.folder(iteration).remove()

    def remove_unfinished(self) -> list[int]:
        """Free the space of saves that never got a manifest. Only while no rank is writing."""
        unfinished = [n for n in self._folders() if not self._has(n, MANIFEST) and not self._has(n, _SET_ASIDE)]
        for iteration in unfinished:
            self._remove(iteration)
        return unfinished

    def set_aside(self, iteration: int) -> None:
        """Stop counting a damaged checkpoint, but keep its files for a person to look at."""
        folder = self.folder(iteration)
        (folder / MANIFEST).copy_to(folder / _SET_ASIDE)
        (folder / MANIFEST).remove()

    def open(self, iteration: int) -> Checkpoint:
        """Checks the manifest and the files' sizes; each piece's checksum is checked when it is read."""
        folder = self.folder(iteration)
        try:
            content = dict((folder / MANIFEST).read_json())
            version, checksum = int(content.pop("version")), content.pop("checksum")
        except (ValueError, TypeError, KeyError):
            raise DamagedState(f"{MANIFEST} cannot be read") from None
        if version > FORMAT_VERSION:
            raise InputError(f"{folder} has format {version}, and this Packtrain reads {FORMAT_VERSION}; upgrade it")
        if checksum != _checksum(content):
            raise DamagedState(f"{MANIFEST} fails its checksum")
        if version == 1:
            table = ModelConfig.from_hf(content["about"]["config"]).parameters
        else:
            table = table_from_json(content["parameters"])
        shards = []
        for shard in content["shards"]:
            if (folder / shard["location"]).size() != shard["size"]:
                raise DamagedState(f"{shard['location']} is missing or cut short")
            pieces = (
                Piece(name, Box(*box), offset, table[name].kinds, tuple(sums))
                for name, box, offset, sums in shard["pieces"]
            )
            shards.append(Shard(shard["location"], shard["size"], tuple(pieces)))
        return Checkpoint(
            SavedState(Progress(**content["progress"]), tuple(shards), str(folder)), content["about"], table
        )

    def newest_first(self, damaged: Callable[[int, str], None]) -> Iterator[Checkpoint]:
        for iteration in reversed(self.iterations()):
            try:
                yield self.open(iteration)
            except DamagedState as error:
                damaged(iteration, str(error))
