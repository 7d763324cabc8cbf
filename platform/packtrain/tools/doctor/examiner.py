"""One node's side of `packtrain doctor`. It works the same as a Ray actor and in the command's own process."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import socket
import time
import uuid
from typing import Any

from packtrain.data.cache.files import cache_root
from packtrain.node.fork_server import Child, ForkServer
from packtrain.node.host import interface_of, torch_has_cuda
from packtrain.node.local import describe_node
from packtrain.node.processes import listening_socket
from packtrain.storage.location import Location

_PATIENCE_SECONDS = 120
_WRITTEN_BYTES = 1 << 25


class NodeExaminer:
    def __init__(self, address: str, device: str) -> None:
        cards = len(glob.glob("/dev/nvidia[0-9]*")) if device != "cpu" else 0
        self._address = address
        self._cards = cards
        self._device = "cuda" if cards and torch_has_cuda() else "cpu"
        self._server = ForkServer(self._device)
        self._listener = listening_socket(address)

    def __repr__(self) -> str:
        return "Examiner(packtrain doctor)"

    def describe(self) -> dict[str, Any]:
        facts = describe_node(self._server, self._device)
        if self._device == "cuda" and not facts["gpus"]:
            self._device = "cpu"
            facts = describe_node(self._server, "cpu") | {"gpu_error": facts["gpu_error"]}
        return facts | {"device": self._device, "nvidia_cards": self._cards}

    def measure(self, gpus: int, shared: Location | None, proof: str) -> dict[str, Any]:
        """Take the measurements of this node that need seconds.

        `shared` is a folder that every node should see, in which the command has left a file named `proof`.
        """
        found: dict[str, Any] = {"failures": {}}
        (rates,) = _answers(
            [Child(self._server.address, "packtrain.tools.doctor.measurements:devices", (self._device,))]
        )
        if isinstance(rates, str):
            found["failures"]["matmul"] = rates
        else:
            found |= rates
        if (size := gpus if self._device == "cuda" else 2) > 1:
            store = self.store_address()
            answer = _answers([self._join(self._device, store, rank, size, rank) for rank in range(size)])[0]
            if isinstance(answer, str):
                found["failures"]["all-reduce"] = answer
            else:
                found["all_reduce_inside"], found["transport_inside"] = answer
        cache = Location.of(cache_root().parent)
        found["storage"] = {str(cache): _storage(cache, None)}
        return found | {"storage": found["storage"] | ({str(shared): _storage(shared, proof)} if shared else {})}

    def store_address(self) -> tuple[str, int]:
        self._listener.close()
        self._listener = listening_socket(self._address)
        return self._listener.getsockname()[:2]

    def pair_up(self, device: str, store: tuple[str, int], rank: int) -> tuple[float, str] | str:
        """All-reduce with the one other node that is given this store."""
        return _answers([self._join(device, store, rank, 2, 0)])[0]

    def _join(self, device: str, store: tuple[str, int], rank: int, size: int, index: int) -> Child:
        arguments = device, store, rank, size, index, interface_of(self._address)
        descriptors = (self._listener.fileno(),) if rank == 0 else ()
        return Child(self._server.address, "packtrain.tools.doctor.measurements:all_reduce", arguments, descriptors)

    def close(self) -> None:
        self._listener.close()
        self._server.close()


def _answers(children: list[Child]) -> list[Any]:
    """Collect each child's answer. A text in place of an answer says what went wrong."""
    answers = []
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for child in children:
        try:
            ready = child.link.poll(max(deadline - time.monotonic(), 0))
            answers.append(child.link.recv() if ready else f"no answer in {_PATIENCE_SECONDS} s")
        except EOFError:
            answers.append(f"its process {child.ending()}")
    for child in children:
        child.close()
    return answers


def _storage(folder: Location, proof: str | None) -> dict[str, Any]:
    file = folder / f".doctor-{socket.gethostname()}-{uuid.uuid4().hex[:8]}"
    try:
        if proof and (folder / proof).size() is None:
            return {"error": "is not the folder that the command sees"}
        data = os.urandom(1 << 20) * (_WRITTEN_BYTES >> 20)
        started = time.perf_counter()
        file.write(data)
        rate = _WRITTEN_BYTES / (time.perf_counter() - started)
        return {"write": rate, "free": shutil.disk_usage(folder.path).free if folder.is_local else None}
    except OSError as error:
        return {"error": f"cannot be written ({error.strerror or error})"}
    finally:
        with contextlib.suppress(OSError):
            file.remove()
