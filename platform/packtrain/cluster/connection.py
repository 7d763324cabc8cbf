"""The cluster for a command: the caller's own, the one that RAY_ADDRESS names, or an embedded one."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from unittest import mock

from packtrain.cluster.local_node import PRIVATE, LocalNode
from packtrain.errors import InputError
from packtrain.node.host import torch_has_cuda

# An embedded cluster's ranks share the real cores, so its logical CPUs must only never run out.
_LOGICAL_CPUS = 64
_CONNECT_SECONDS = 5.0


def _require_a_listener(address: str) -> None:
    """Refuse an address at which nothing listens. Ray itself would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"RAY_ADDRESS leads to {address}, where no Ray cluster answers ({error}); set it to the head's HOST:PORT, "
            "or unset it to train on this machine"
        ) from None


class Connection(contextlib.ExitStack):
    """Connects when first needed, and on exit undoes only what it did."""

    def __init__(self) -> None:
        super().__init__()
        self._connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self.embedded = not self._connected and os.environ.get("RAY_ADDRESS", "local") in ("", "local")

    def open(self, ranks: int = 1, device: str = "auto", trains: bool = False) -> None:
        """Connect, unless that is done. With `trains`, an embedded cluster gets ready for ranks while it starts."""
        if self._connected:
            return
        address = os.environ.get("RAY_ADDRESS", "")
        node = None
        if self.embedded:
            gpus = None if device != "cpu" and torch_has_cuda() else 0
            ranks_on = ("cpu" if gpus == 0 else "cuda") if trains else None
            node = LocalNode(max(ranks, _LOGICAL_CPUS), ranks_on=ranks_on, num_gpus=gpus, include_dashboard=True)
            self.callback(node.close)
        elif "://" in address:
            raise InputError(
                f"RAY_ADDRESS is {address}, but a driver must run on a node of the cluster; "
                "use `packtrain submit` or `ray job submit`, or HOST:PORT of the head on one of its nodes"
            )
        elif address != "auto":
            _require_a_listener(address)
        import ray

        from packtrain.cluster.ray_internals import address_of_auto, on_loopback, silent_raylets

        if node:
            self.enter_context(mock.patch.dict(os.environ, PRIVATE))
            self.enter_context(on_loopback())
            address = node.wait()["address"]
        elif address == "auto" and (found := address_of_auto()):  # it may be that of a cluster that has ended
            _require_a_listener(found)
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
