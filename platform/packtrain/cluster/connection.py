"""The cluster for a command: the caller's own, the one that RAY_ADDRESS names, or an embedded one."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
import threading
from concurrent.futures import Future
from unittest import mock

from packtrain.cluster.local_node import PRIVATE, LocalNode
from packtrain.data.corpus import Tokenizing
from packtrain.data.records import Document
from packtrain.data.tokenize import Part, tokenize
from packtrain.data.tokenizer import Codec
from packtrain.errors import InputError
from packtrain.node.host import torch_has_cuda

# An embedded cluster's ranks share the real cores, so its logical CPUs must only never run out.
_LOGICAL_CPUS = 64
_WORTH_A_CLUSTER = 1 << 24  # bytes in a source


class Connection(contextlib.ExitStack):
    """Connects when first needed, and on exit undoes only what it did."""

    def __init__(self) -> None:
        super().__init__()
        self._connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self.embedded = not self._connected and os.environ.get("RAY_ADDRESS", "local") in ("", "local")

    def open(self, ranks: int = 1, device: str = "auto") -> None:
        if self._connected:
            return
        address, node = os.environ.get("RAY_ADDRESS", ""), None
        if self.embedded:
            gpus = None if device != "cpu" and torch_has_cuda() else 0
            node = LocalNode(max(ranks, _LOGICAL_CPUS), num_gpus=gpus, include_dashboard=True)
            self.callback(node.close)
        elif "://" in address:
            raise InputError(
                f"RAY_ADDRESS is {address}, but a driver must run on a node of the cluster; "
                "use `packtrain submit` or `ray job submit`, or HOST:PORT of the head on one of its nodes"
            )
        import ray

        from packtrain.cluster.ray_internals import on_loopback, silent_raylets

        if node:
            self.enter_context(mock.patch.dict(os.environ, PRIVATE))
            self.enter_context(on_loopback())
            import ray.train  # while the node starts

            address = node.wait()["address"]
        terminate = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ray.exceptions.AuthenticationError) as error:
            raise InputError(f"the Ray cluster at {address} cannot be used: {str(error)[:400]}") from None
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, terminate)  # Ray puts in one that exits at once
        self.enter_context(silent_raylets())
        self.callback(ray.shutdown)
        self._connected = True


def _tokenize_on_one_core(codec: Codec, documents: list[Document]) -> Part:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return tokenize(codec, documents)


class ClusterTokenizing(Tokenizing):
    """Large sources' parts become Ray tasks. The driver reads and stores, so nodes need no access to either."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection, self._cpus = connection, 0

    def capacity(self) -> int:
        return self._cpus + super().capacity()

    def submit(self, codec: Codec, documents: list[Document], source_bytes: int) -> Future[Part]:
        if not self._connection.embedded and source_bytes >= _WORTH_A_CLUSTER:
            self._connection.open()
            import ray

            if not self._cpus:
                self._cpus = int(ray.available_resources().get("CPU", 0))
                self._task = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_tokenize_on_one_core)
                self._codec = ray.put(codec)
            if self._cpus:
                return self._task.remote(self._codec, documents).future()
        return super().submit(codec, documents, source_bytes)
