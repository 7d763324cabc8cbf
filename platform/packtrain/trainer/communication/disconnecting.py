"""Leaving all process groups, even while a collective waits for a peer that has died or hangs."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import threading
from collections.abc import Iterator

import torch.distributed as dist

from packtrain.trainer.communication.connecting import CONNECTING_THREAD

_CONNECTING_SECONDS = 1.0


def break_collectives(on_gpu: bool, store_port: int) -> None:
    """Make every wait for another rank end, on whichever thread it is. This may be called again and again.

    gloo has no working abort, but its operations fail once their sockets are shut down. NCCL has one, and keeps some
    sockets from one communicator to the next, so on a GPU only the connections to the ranks' store are shut down.
    """
    for connection in _tcp_connections():
        with contextlib.suppress(OSError):  # a listening socket has no peer, and is left alone
            ports = connection.getpeername()[1], connection.getsockname()[1]
            if not on_gpu or store_port in ports:
                connection.shutdown(socket.SHUT_RDWR)
    if on_gpu and dist.is_initialized():
        dist.distributed_c10d._abort_process_group()


def leave_process_groups(on_gpu: bool) -> None:
    """Forget every process group, after `break_collectives`, so that the process can join new ones."""
    for thread in threading.enumerate():
        if thread.name == CONNECTING_THREAD:
            thread.join(_CONNECTING_SECONDS)
            if thread.is_alive():
                raise RuntimeError("it is still connecting to other ranks")
    if dist.is_initialized():
        # Destroying an NCCL communicator would wait for its peers.
        (dist.distributed_c10d._abort_process_group if on_gpu else dist.destroy_process_group)()
    # torch names groups by a counter, which stays raised if the first group failed to connect.
    dist.distributed_c10d._world.group_count = 0


def _tcp_connections() -> Iterator[socket.socket]:
    """Yield a duplicate of each TCP socket of this process."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            duplicate = os.dup(descriptor)
        except OSError:  # another thread has closed it
            continue
        try:
            connection = socket.socket(fileno=duplicate)
        except OSError:
            os.close(duplicate)
            continue
        with connection:
            if connection.family in (socket.AF_INET, socket.AF_INET6) and connection.type == socket.SOCK_STREAM:
                yield connection
