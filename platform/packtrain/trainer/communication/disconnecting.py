"""Leaving all process groups, even while a collective waits for a peer that has died or hangs."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import threading
from collections.abc import Callable, Iterator

import torch.distributed as dist

_CONNECTING_SECONDS = 1.0


class _Connecting(threading.Thread):
    """Runs a function that makes a process group, and notes which sockets the process has opened meanwhile."""

    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self._function: Callable[[], None] | None = function
        self._earlier = _socket_inodes()
        self._opened: set[int] | None = None

    def run(self) -> None:
        function, self._function = self._function, None
        if function:
            function()
        self._opened = _socket_inodes() - self._earlier

    def has_opened(self, inode: int) -> bool:
        return inode not in self._earlier if self._opened is None else inode in self._opened


_CONNECTING: list[_Connecting] = []  # one for each of the process's groups, which torch also keeps globally


def connect_in_a_thread(function: Callable[[], None]) -> None:
    """Start a function that makes a process group, in a way that lets `break_collectives` find the group's sockets."""
    thread = _Connecting(function)
    _CONNECTING.append(thread)
    thread.start()


def break_collectives(on_gpu: bool, store_port: int) -> None:
    """Make every wait for another rank end, on whichever thread it is. This may be called again and again.

    gloo has no working abort, but its operations fail once their sockets are shut down. NCCL has one, and keeps some
    sockets from one communicator to the next, so on a GPU only the connections to the ranks' store are shut down.
    Other connections, such as one that a user's objective keeps open, are left alone.
    """
    for connection in _tcp_connections():
        with contextlib.suppress(OSError):  # a listening socket has no peer, and is left alone
            ports = connection.getpeername()[1], connection.getsockname()[1]
            inode = os.fstat(connection.fileno()).st_ino
            if store_port in ports or (not on_gpu and any(thread.has_opened(inode) for thread in _CONNECTING)):
                connection.shutdown(socket.SHUT_RDWR)
    if on_gpu and dist.is_initialized():
        dist.distributed_c10d._abort_process_group()


def leave_process_groups(on_gpu: bool) -> None:
    """Forget every process group, after `break_collectives`, so that the process can join new ones."""
    while _CONNECTING:
        thread = _CONNECTING.pop()
        thread.join(_CONNECTING_SECONDS)  # one that an interrupt kept from starting raises a RuntimeError too
        if thread.is_alive():
            raise RuntimeError("it is still connecting to other ranks")
    if dist.is_initialized():
        # Destroying an NCCL communicator would wait for its peers.
        (dist.distributed_c10d._abort_process_group if on_gpu else dist.destroy_process_group)()
    # torch names groups by a counter, which stays raised if the first group failed to connect.
    dist.distributed_c10d._world.group_count = 0


def _socket_inodes() -> set[int]:
    return {os.fstat(connection.fileno()).st_ino for connection in _tcp_connections()}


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
