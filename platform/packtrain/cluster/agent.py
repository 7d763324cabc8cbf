"""An actor on each node that holds what must outlive the rank groups: the fork server and the snapshots."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ray

from packtrain.checkpoint.shards import write_shard
from packtrain.checkpoint.snapshot import Slot, Snapshot
from packtrain.checkpoint.state import Shard
from packtrain.checkpoint.store import CheckpointStore
from packtrain.data.cache.access import Cache
from packtrain.data.cache.checksums import DamagedCache
from packtrain.data.cache.files import cache_root
from packtrain.data.cache.store import Store
from packtrain.data.cache.token_files import FETCHED
from packtrain.node.fork_server import take_or_start
from packtrain.node.host import free_memory
from packtrain.node.local import describe_node
from packtrain.node.processes import listening_socket
from packtrain.node.rescuer import Rescuer, RescuerContact
from packtrain.runs.lock import describe_process
from packtrain.runs.rescue.writing import Rescue
from packtrain.storage.claims import Claim
from packtrain.storage.landmark import Landmark
from packtrain.storage.local_cache import cache_home
from packtrain.storage.location import Location, copy_files, map_in_threads
from packtrain.storage.retries import is_transient

_SILENCE_SECONDS = 10.0


@dataclass(frozen=True)
class Bundle:
    """Files that ranks read from a local disk."""

    name: str  # its folder, in the run's folder and in a node's cache; it changes with the content
    root: Path  # on the driver
    sizes: dict[str, int]

    def missing(self, root: Path) -> list[str]:
        return sorted(name for name, size in self.sizes.items() if Location.of(root / name).size() != size)


class UnstoredRecords(NamedTuple):
    """A rank group's records, which a rescue needs until the driver has stored those of their iterations."""

    generation: int
    rank: int  # the group's first
    records: list[tuple[int, bytes]]  # each one's iteration, and its pickled GroupRecords
    stored: int  # the last iteration whose record is no longer needed


class BundleFiles:
    """The part of an actor that provides bundles on its node. Their folders stay claimed for as long as it lives."""

    def __init__(self) -> None:
        self._claims = list[Claim]()

    def find(self, bundle: Bundle) -> Path | None:
        """Return the folder in which this node has the bundle's files already, or None."""
        if not bundle.missing(bundle.root):
            return bundle.root
        root = cache_home() / bundle.name
        self._claims.append(Claim(root))
        return None if bundle.missing(root) else root

    def fetch(self, bundle: Bundle, run: Location) -> Path:
        """Copy the bundle's missing files from the run's folder, and return the local folder that now has them."""
        root = cache_home() / bundle.name
        copy_files(bundle.missing(root), run / bundle.name, Location.of(root))
        return root


class NodeAgent(BundleFiles):
    def __init__(self, run: str, device: str, prepares: bool, rescue: Rescue) -> None:
        super().__init__()
        self._run = run
        self._device = device
        self._server = take_or_start(device) if prepares else None
        self._slots: dict[str, tuple[Snapshot, Slot]] = {}
        self._lock = threading.Lock()
        self._filling: dict[str, threading.Lock] = {}
        self._lifeline = listening_socket(ray.util.get_node_ip_address())
        self._rescuer = Rescuer(listening_socket(ray.util.get_node_ip_address()), rescue)

    def __repr__(self) -> str:
        return f"NodeAgent(run={self._run})"

    def sees(self, file: Location, token: str) -> bool | None:
        """Return whether this node finds the token in the file, or None while the storage is away."""
        try:
            return token.encode() in file.read()
        except OSError as error:
            return None if is_transient(error) else False

    def lifeline(self) -> tuple[str, int]:
        """Return an address that takes connections, and reads nothing from them, for as long as this process lives."""
        return self._lifeline.getsockname()[:2]

    def rescuer(self) -> tuple[RescuerContact, dict[str, Any]]:
        """Return how to reach the node's rescuer, and a description of its process."""
        contact = self._rescuer.contact()
        return contact, describe_process(contact.pid)

    def ping(self) -> tuple[int, bool]:
        """Return the memory that snapshots could have, and whether the fork server is alive."""
        held = sum(slot.size for _, slot in list(self._slots.values()))
        return free_memory() + held, self._server is not None and self._server.alive

    def prepare(self) -> tuple[str, dict[str, Any]]:
        """Start the fork server if need be. Once ranks can be forked, return its address and the node's facts."""
        if self._server is None or not self._server.alive:
            self._server = take_or_start(self._device)
        facts = describe_node(self._server, self._device) | {"keeper_pid": os.getpid()}
        gpus = {"visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES")} if self._device == "cuda" else {}
        return self._server.address, facts | gpus

    def shares(self, landmark: Landmark) -> bool:
        return landmark.is_in_sight()

    def local_cache_root(self) -> Path:
        return cache_root()

    def copy_tokens(self, store: Store, names: list[str]) -> Path:
        """Copy these token files into this node's cache, and return its root.

        Ranks fetch whatever else they read as they go.
        """
        cache = Cache(cache_root(), store)
        self._claims.append(Claim(cache.root / FETCHED))
        with contextlib.suppress(DamagedCache):  # a rank will find that too, and have the cache built again
            map_in_threads(cache.path, names)
        return cache.root

    def adopt(self, snapshot: Snapshot, path: str, records: UnstoredRecords | None) -> None:
        """Hold a rank's slot open, so that it outlives the rank."""
        self.add_records(records)
        self._slot_for(snapshot, path)

    def add_records(self, records: UnstoredRecords | None) -> None:
        if records:
            self._rescuer.add_records(*records)

    def _slot_for(self, snapshot: Snapshot, path: str | None) -> Slot:
        """Return the slot for this snapshot: the rank's own at `path`, or else one for a copy."""
        with self._lock:
            slot = self._slots[snapshot.key][1] if snapshot.key in self._slots else Slot(snapshot.shard.size, path)
            self._slots[snapshot.key] = snapshot, slot
            self._rescuer.hold(snapshot.key, slot.path, (snapshot, path is None))
        return slot

    def read(self, key: str, iteration: int, offset: int, length: int) -> bytes:
        entry = self._slots.get(key)
        return entry[1].read_if(iteration, offset, length) if entry else b""

    def copy(self, snapshot: Snapshot, source: Any, records: UnstoredRecords | None) -> float:
        """Take a copy from another node's agent. Returns the CPU seconds that both spent.

        The bytes go over a socket of their own; Ray's object store would copy them three more times.
        """
        self.add_records(records)
        with self._filling.setdefault(snapshot.key, threading.Lock()):  # a checkpoint's snapshot may overtake one
            return self._receive(snapshot, source)

    def _receive(self, snapshot: Snapshot, source: Any) -> float:
        started = time.thread_time()
        reused = snapshot.key in self._slots
        slot = self._slot_for(snapshot, None)
        slot.stamp, password = 0, secrets.token_bytes(16)
        with listening_socket(ray.util.get_node_ip_address()) as listener, contextlib.suppress(OSError):
            listener.settimeout(_SILENCE_SECONDS)
            sending = source.send.remote(
                snapshot.key, snapshot.progress.iteration, listener.getsockname()[:2], password
            )
            with listener.accept()[0] as connection:
                connection.settimeout(_SILENCE_SECONDS)
                with connection.makefile("rb") as stream:
                    whole = secrets.compare_digest(stream.read(len(password)), password) and slot.fill_from(stream)
            if whole and (sender_cost := ray.get(sending)) is not None:
                slot.stamp = snapshot.progress.iteration
                return sender_cost + time.thread_time() - started if reused else 0.0  # new pages cost only once
        return 0.0

    def send(self, key: str, iteration: int, address: tuple[str, int], password: bytes) -> float | None:
        """Send a slot to another node's agent, and return the CPU seconds spent.

        Return None unless the slot held that iteration throughout.
        """
        started = time.thread_time()
        with socket.create_connection(address, _SILENCE_SECONDS) as connection:
            slot = self._slots[key][1]
            connection.sendall(password)
            slot.send_to(connection)
            # The kernel sends from the slot's own pages, so they must not change until they have all been read.
            connection.recv(1)
        return time.thread_time() - started if slot.stamp == iteration else None

    def inventory(self) -> list[tuple[Snapshot, str]]:
        """Return the snapshots that are whole, each with its path."""
        entries = list(self._slots.values())
        return [(snapshot, slot.path) for snapshot, slot in entries if slot.stamp == snapshot.progress.iteration]

    def free_snapshots(self, newest: int, spared: int | None) -> None:
        """Free the snapshots of the generations before `newest`, except `spared`."""
        with self._lock:
            older = {key: each.generation for key, (each, _) in self._slots.items() if each.generation < newest}
            freed = {key: generation for key, generation in older.items() if generation != spared}
            self._rescuer.free(set(freed), set(freed.values()))
            for key in freed:
                del self._slots[key]  # the file closes once no thread reads it

    def persist(self, snapshot: Snapshot, store: CheckpointStore, attempt: str) -> Shard:
        """Write a snapshot as a checkpoint's shard, for when no rank is there to do it."""
        values = self._slots[snapshot.key][1].values(snapshot.shard, snapshot.progress.iteration)
        store.begin(snapshot.progress.iteration, attempt)
        return write_shard(
            snapshot.shard, values, store.shard_file(snapshot.progress.iteration, snapshot.rank, attempt)
        )
