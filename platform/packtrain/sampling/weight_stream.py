"""Weights on their way from the ranks to a sampler, over sockets between the two and a slice at a time.

A sampler sends a rank's password, and gets the list of the slices that the rank holds. Each later request is a line of
JSON that names a part of one. The reply is one byte that says whether the rank still has the weights of the iteration
that was asked for, and then their values. So no sampler ever joins the weights of two iterations.
"""

from __future__ import annotations

import contextlib
import json
import secrets
import socket
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from packtrain.checkpoint.export import DTYPES
from packtrain.node.calls import WeightOffer
from packtrain.node.processes import listening_socket
from packtrain_models.boxes import Box, Slice
from packtrain_models.parameters import ParameterTable, is_adapter
from packtrain_models.stored.tensors import as_bytes, torch_type

if TYPE_CHECKING:
    from torch import Tensor

_SILENCE_SECONDS = 60.0
_STILL_THERE, _CHANGED = b"+", b"-"


class WeightsUnavailable(Exception):
    """A rank was lost, or changed its weights, before a sampler had read all of them."""


class WeightServer:
    """Serves a rank's share of the weights from background threads, between `offer` and `withdraw`.

    `shares` has a view of the live values of each slice. `peer` is an address on the network that the cluster uses.
    """

    def __init__(self, shares: Mapping[Slice, Tensor], peer: tuple[str, int]) -> None:
        self._slices = list(shares)
        self._views = list(shares.values())
        self._lock = threading.Lock()
        self._iteration: int | None = None
        self._listener = listening_socket(_own_address_towards(peer))
        self.address: tuple[str, int] = self._listener.getsockname()[:2]
        self.password = secrets.token_bytes(16)
        threading.Thread(target=self._accept, daemon=True).start()

    def offer(self, iteration: int) -> None:
        self._iteration = iteration

    def withdraw(self) -> None:
        """Refuse all further reads, and wait for one that is under way. Call this before the weights change."""
        self._iteration = None
        with self._lock:
            pass

    def close(self) -> None:
        self.withdraw()
        self._views = []
        with contextlib.suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)  # which ends the wait in `accept`

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection, _stream_of(connection) as stream:
            if not secrets.compare_digest(stream.read(len(self.password)), self.password):
                return
            connection.settimeout(None)  # a sampler may spend minutes on other ranks' slices
            _send_line(stream, self._slices)
            for line in stream:
                content = self._values(*json.loads(line))
                stream.write(_CHANGED if content is None else _STILL_THERE)
                stream.write(b"" if content is None else content)
                stream.flush()

    def _values(self, iteration: int, number: int, part: list[int], dtype: str) -> memoryview | None:
        with self._lock:
            if iteration != self._iteration:
                return None
            values = self._views[number][Box(*part).within(self._slices[number].box)]
            return as_bytes(values.to(torch_type(dtype), copy=True).cpu(), dtype)


class WeightReader(contextlib.ExitStack):
    """Reads the weights of one iteration from all ranks. Adapters and buffers come in fp32, the rest in `precision`."""

    def __init__(self, offers: Sequence[WeightOffer], iteration: int, table: ParameterTable, precision: str) -> None:
        super().__init__()
        self._offers = offers
        self._iteration = iteration
        self._table = table
        self._precision = precision
        self._holders: dict[str, list[tuple[Box, int, IO[bytes]]]] = defaultdict(list)
        self.received = 0  # bytes

    def _connect(self) -> None:
        for offer in self._offers:
            connection = self.enter_context(socket.create_connection(offer.address, _SILENCE_SECONDS))
            stream = _stream_of(connection)
            self.callback(_close_quietly, stream)
            stream.write(offer.password)
            stream.flush()
            if not (listing := stream.readline()).endswith(b"\n"):
                raise ConnectionError(f"the rank at {offer.address[0]} has closed the connection")
            for number, (name, box) in enumerate(json.loads(listing)):
                self._holders[name].append((Box(*box), number, stream))

    def read(self, name: str, box: Box) -> np.ndarray:
        try:
            if not self._holders:
                self._connect()
            return self._read(name, box)
        except OSError as error:
            raise WeightsUnavailable(f"{name} could not be read from the ranks ({error})") from None

    def _read(self, name: str, box: Box) -> np.ndarray:
        import torch

        dtype = DTYPES["fp32" if self._table[name].buffer or is_adapter(name) else self._precision][0]
        parts = [(part, number, stream) for held, number, stream in self._holders[name] if (part := held.overlap(box))]
        assert sum(part.size for part, _, _ in parts) == box.size, f"the ranks do not hold all of {name}"
        for part, number, stream in parts:  # all first, so that the ranks copy from their devices at the same time
            _send_line(stream, [self._iteration, number, part, dtype])
        out = torch.empty(box.shape)
        for part, _, stream in parts:
            values = torch.empty(part.shape, dtype=torch_type(dtype))
            if (state := stream.read(1)) == _CHANGED:
                raise WeightsUnavailable(f"the ranks no longer have the weights of iteration {self._iteration}")
            if not state or stream.readinto(as_bytes(values, dtype)) != values.nbytes:  # type: ignore[attr-defined]
                raise ConnectionError("a rank has closed the connection")
            out[part.within(box)] = values
            self.received += values.nbytes
        return out.numpy()


def _stream_of(connection: socket.socket) -> IO[bytes]:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.settimeout(_SILENCE_SECONDS)
    return connection.makefile("rwb")  # type: ignore[return-value]


def _close_quietly(stream: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # it may have a request left that a dead rank cannot take
        stream.close()


def _send_line(stream: IO[bytes], value: Any) -> None:
    stream.write(json.dumps(value).encode() + b"\n")
    stream.flush()


def _own_address_towards(peer: tuple[str, int]) -> str:
    """Return this machine's address on the route to `peer`. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in peer[0] else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)
        return probe.getsockname()[0]
