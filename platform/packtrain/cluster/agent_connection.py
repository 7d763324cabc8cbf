"""The driver's connection to one node's agent."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait as select_readable
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from packtrain.cluster.agent import Bundle, NodeAgent
from packtrain.cluster.helper_actors import helper_actor
from packtrain.data.cache.checksums import DamagedCache
from packtrain.data.cache.files import DESCRIPTION
from packtrain.data.prepare import PreparedData
from packtrain.elastic.placement import Agent
from packtrain.errors import InputError, RunError
from packtrain.node.rescuer import RescuerLine
from packtrain.runs.rescue.files import RescueFolder
from packtrain.runs.rescue.writing import Rescue
from packtrain.storage.landmark import Landmark
from packtrain.storage.location import Location, copy_files, map_in_threads

_PING_SECONDS = 3.0  # a killed agent shows at once, by its lifeline
_LOOK_SECONDS = 0.5  # between two looks at whether the node is wanted for more than it is ready for
_SILENCE_SECONDS = 10.0
_SEEING_SECONDS = 5.0  # a network file system may be slow to show a new file
_ATTEMPTS = 3
_COPIED_TOKENS = 1 << 24  # a corpus up to this size is copied whole, and then outlasts an outage of the store


@dataclass(frozen=True)
class Needs:
    """What the run asks of every node."""

    run: str
    folder: Location
    token: str  # in the folder's driver.json
    device: str
    resources: dict[str, int]  # of one rank group
    data: PreparedData
    # The recipe keys of the weights that ranks would read now. Most runs need their initial weights only until their
    # first checkpoint, and a scorer's only until it has scored every sample.
    wanted_inputs: Callable[[], Sequence[str]]
    bundle_of: Callable[[str], Bundle]  # the files of the input with that key
    rescue: RescueFolder
    storage_timeout: float
    accelerators: tuple[str, ...]  # Ray's types that the run may use; none means any
    autoscaled: bool
    outage_is_possible: Callable[[], bool]  # whether the driver itself finds the storage away


@dataclass(frozen=True)
class ReadyNode:
    """What a rank needs of its node."""

    server: str
    facts: dict[str, Any]
    tokens_root: Path
    inputs: dict[str, Path]  # the folders of weights, by the recipe key that names them


class _Gone(Exception):
    pass


class AgentConnection:
    """A node's agent, and a thread that makes the node ready and then keeps in touch."""

    def __init__(
        self,
        node: str,
        name: str,
        needs: Needs,
        prepares: bool,
        uploading: threading.Lock,
        sees_folder: bool,
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called, on some thread, when the node has become ready or its agent is gone."""
        self.name = name
        self._needs = needs
        self._uploading = uploading
        self.prepares = prepares
        actor_class = helper_actor(NodeAgent, node, max_concurrency=64)
        self.rescuer_name = uuid.uuid4().hex[:8]
        rescue = Rescue(needs.rescue, self.rescuer_name, needs.data.plan, needs.storage_timeout)
        self.actor = actor_class.remote(needs.run, needs.device, prepares, rescue)
        self.rescuer_process: dict[str, Any] | None = None
        self._rescuer_line: RescuerLine | None = None
        self._wake = wake
        self.sees_folder = sees_folder  # asked once for each node, so that a new agent needs no storage
        self.heard: float | None = None
        self.free_memory = 0
        self.memory_at_first = 0  # that was free before the node had ranks
        self.ready: ReadyNode | None = None
        self.last_ready: ReadyNode | None = None  # still there if the fork server has only just died
        self.error: Exception | None = None
        self.gone = threading.Event()
        self._thread = threading.Thread(target=self._keep_in_touch, daemon=True)
        self._thread.start()

    @property
    def answers(self) -> bool:
        return not self.gone.is_set() and self.heard is not None and time.monotonic() - self.heard < _SILENCE_SECONDS

    @property
    def lacks_weights(self) -> bool:
        """Whether the run has come to want weights that the node lacks, as when its only checkpoint is damaged."""
        return self.ready is not None and not self.ready.inputs.keys() >= set(self._needs.wanted_inputs())

    @property
    def state(self) -> Agent:
        if self.heard is None:
            return Agent.STARTING
        if not self.answers:
            return Agent.SILENT
        return Agent.READY if self.ready and not self.lacks_weights else Agent.ANSWERING

    def _get(self, call: Any) -> Any:
        while not ray.wait([call], timeout=0.5)[0]:
            if self.gone.is_set():
                raise _Gone
            if self.heard and time.monotonic() - self.heard > 2 and ray.wait([self.actor.ping.remote()], timeout=2)[0]:
                self.heard = time.monotonic()
        result = ray.get(call)
        self.heard = time.monotonic()
        return result

    def _keep_in_touch(self) -> None:
        attempts = 0
        try:
            if not self.sees_folder:
                self._check_folder()
                self.sees_folder = True
            address = self._get(self.actor.lifeline.remote())
            threading.Thread(target=self._watch_lifeline, args=(address,), daemon=True).start()
            contact, self.rescuer_process = self._get(self.actor.rescuer.remote())
            with contextlib.suppress(OSError):  # behind a firewall, the rescuer goes by the end of the agent
                self._rescuer_line = RescuerLine(contact)
            while not self.gone.is_set():
                self.free_memory, forking = self._get(self.actor.ping.remote())
                self.memory_at_first = self.memory_at_first or self.free_memory
                if (self.ready and not forking) or self.lacks_weights:
                    self.ready = None
                if self.ready or not self.prepares:
                    self._rest()
                    continue
                try:
                    self.ready = self.last_ready = self._get_ready()
                    attempts = 0
                    self._wake()
                except (RayTaskError, OSError) as error:
                    if self._needs.outage_is_possible():
                        self.gone.wait(1)
                    elif (attempts := attempts + 1) == _ATTEMPTS:
                        cause = getattr(error, "cause", error)
                        raise RunError(f"node {self.name} cannot start ranks: {cause}") from None
        except (InputError, RunError) as error:
            self.error = error
        except (RayError, _Gone):
            pass
        self.gone.set()

    def _rest(self) -> None:
        """Wait until the next ping is due, or until the node has something to prepare."""
        for _ in range(round(_PING_SECONDS / _LOOK_SECONDS)):
            if self.gone.wait(_LOOK_SECONDS) or (self.prepares and not self.ready) or self.lacks_weights:
                return

    def _watch_lifeline(self, address: tuple[str, int]) -> None:
        """Notice that the agent has been killed, which the kernel tells at once and Ray only after seconds.

        Only a refusal after a connection counts, since a firewall may refuse them all or cut an idle one.
        """
        has_connected = False
        while not self.gone.is_set():
            try:
                line = socket.create_connection(address, _SILENCE_SECONDS)
            except OSError as error:
                if has_connected and isinstance(error, ConnectionRefusedError):
                    self.gone.set()
                    self._wake()
                return
            with line:
                has_connected = True
                while not (self.gone.is_set() or select_readable([line], _SILENCE_SECONDS)):
                    pass
            time.sleep(0.01)

    def _check_folder(self) -> None:
        needs = self._needs
        deadline = None
        while not (seen := self._get(self.actor.sees.remote(needs.folder / "driver.json", needs.token))):
            if seen is None and needs.outage_is_possible():
                deadline = None
            deadline = deadline or time.monotonic() + _SEEING_SECONDS
            if time.monotonic() > deadline or self.gone.wait(0.5):
                raise InputError(
                    f"node {self.name} cannot see run.dir {needs.folder}; "
                    "use a folder that every node mounts, or an s3:// URI that every node has credentials for"
                )

    def _get_ready(self) -> ReadyNode:
        needs = self._needs
        tokens = self._provide_tokens()
        inputs = {
            key: provide_bundle(needs.bundle_of(key), self.actor, self._get, needs.folder, self._uploading)
            for key in needs.wanted_inputs()
        }
        server, facts = self._get(self.actor.prepare.remote())
        return ReadyNode(server, facts, tokens, inputs)

    def _provide_tokens(self) -> Path:
        """Make the tokens available on the node, and return the root of the cache that its ranks are to use."""
        data = self._needs.data
        if not data.all_corpora:
            return self._get(self.actor.local_cache_root.remote())
        landmark = Landmark.of(Location.of(data.root / data.all_corpora[0].name / DESCRIPTION))
        tokens = sum(each.description["tokens"] for each in data.all_corpora)
        budget = data.plan.disk_budget_gb
        is_small = tokens <= min(_COPIED_TOKENS, _COPIED_TOKENS if budget is None else budget * 1e9 / 4)
        with contextlib.suppress(DamagedCache):  # a rank will find that too, and have the cache built again
            if self._get(self.actor.shares.remote(landmark)):
                with self._uploading:
                    map_in_threads(data.all_corpora[0].cache.path, data.files() if is_small else ())
                return data.root
            with self._uploading:
                if not all(corpus.cache.publishes for corpus in data.all_corpora):
                    data.publish()
            return self._get(self.actor.copy_tokens.remote(data.plan.store, data.files() if is_small else []))
        return data.root

    def close(self) -> None:
        self.gone.set()
        ray.kill(self.actor)

    def let_the_rescuer_go(self, dismiss: bool) -> None:
        """Close the line to the node's rescuer. Unless it is dismissed, it saves what it holds."""
        if self._rescuer_line:
            self._rescuer_line.close(dismiss)

    def join(self) -> None:
        self._thread.join(5)


def provide_bundle(
    bundle: Bundle, actor: Any, get: Callable[[Any], Any], run: Location, uploading: threading.Lock
) -> Path:
    """Return where an actor's node has these files, after fetching them by way of the run's folder if it must."""
    if (root := get(actor.find.remote(bundle))) is not None:
        return root
    with uploading:
        staged = run / bundle.name
        copy_files(
            [name for name, _ in bundle.sizes.items() - staged.sizes().items()], Location.of(bundle.root), staged
        )
    return get(actor.fetch.remote(bundle, run))
