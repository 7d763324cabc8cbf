"""A small process on each node that holds the node's snapshots open, and saves them if the driver disappears.

Ray ends a driver's actors with the driver, and a node's actors with the head, so this process runs outside Ray. The
driver keeps a TCP connection to it, on which it only ever sends a password and, at the end, a dismissal. The kernel
closes that connection when the driver is killed, and its keep-alive probes fail when the driver's machine is gone. A
driver that is merely suspended causes neither.

Until it is needed, the process imports only the standard library, and keeps what it is told as pickled bytes.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Collection, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, Any, NamedTuple

SILENCE_SECONDS = 25  # of the driver's machine, after which it counts as lost
_PROBE_SECONDS = 5
_PASSWORD_BYTES = 16
_DISMISSAL = b"."


class RescuerContact(NamedTuple):
    """What the driver needs to connect to a rescuer."""

    address: tuple[str, int]
    password: bytes
    pid: int


class HeldState(NamedTuple):
    """All that a rescuer has been given."""

    slots: dict[str, tuple[IO[bytes], bytes]]  # by a snapshot's key, its memory and its pickled description
    records: dict[tuple[int, int], dict[int, bytes]]  # by generation and rank, the pickled record of each iteration


class Rescuer:
    """The node agent's handle on its rescuer. Any thread may use it.

    `rescue` is a function that takes a `HeldState`. The rescuer calls it once it has ended the agent and its ranks.
    """

    def __init__(self, listener: socket.socket, rescue: Any) -> None:
        self._address = listener.getsockname()[:2]
        self._password = secrets.token_bytes(_PASSWORD_BYTES)
        self._lock = threading.Lock()
        self._pipe, theirs = Pipe()
        with listener, theirs:
            descriptors = listener.fileno(), theirs.fileno()
            command = [sys.executable, "-P", __file__, *map(str, descriptors)]
            self._starter = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=descriptors, cwd="/", start_new_session=True
            )
        paths = list(map(os.path.abspath, sys.path))  # the rescuer has another working folder
        self._send(os.getpid(), self._password, paths, pickle.dumps(rescue))

    def contact(self) -> RescuerContact:
        """Wait until the rescuer is up, and return its contact. Call this once."""
        self._starter.wait()
        return RescuerContact(self._address, self._password, self._pipe.recv())

    def hold(self, key: str, path: str, description: object) -> None:
        """Have the rescuer keep the memory at `path` open, in place of whatever it had under this key."""
        self._send("hold", key, path, pickle.dumps(description))

    def add_records(self, generation: int, rank: int, records: Sequence[tuple[int, bytes]], stored: int) -> None:
        """Give the rescuer further iterations' records, and let it drop those up to iteration `stored`."""
        self._send("records", (generation, rank), records, stored)

    def free(self, keys: Collection[str], generations: Collection[int]) -> None:
        """Have the rescuer drop these snapshots, and the records of these generations."""
        self._send("free", keys, generations)

    def _send(self, *message: object) -> None:
        with self._lock, contextlib.suppress(OSError):  # without this rescuer, those with the other copies remain
            self._pipe.send(message)


class RescuerLine:
    """The driver's connection to a rescuer. If it ends without a dismissal, the rescue begins."""

    def __init__(self, contact: RescuerContact) -> None:
        from packtrain.forks import close_in_forks  # the rescuer runs this file without the package

        self._socket = socket.create_connection(contact.address, _PROBE_SECONDS)
        close_in_forks(self._socket)
        self._socket.sendall(contact.password)

    def close(self, dismiss: bool) -> None:
        with contextlib.suppress(OSError), self._socket:
            self._socket.sendall(_DISMISSAL if dismiss else b"")


def is_a_rescuer(command_line: Sequence[str]) -> bool:
    return any(word.endswith("/packtrain/node/rescuer.py") for word in command_line)


def _accept_the_driver(listener: socket.socket, password: bytes) -> socket.socket | None:
    """Accept a connection, and return it if it comes from the driver."""
    line = listener.accept()[0]
    line.settimeout(_PROBE_SECONDS)
    with contextlib.suppress(OSError):
        if secrets.compare_digest(line.recv(len(password), socket.MSG_WAITALL), password):
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_SECONDS)
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, SILENCE_SECONDS // _PROBE_SECONDS - 1)
            return line
    line.close()
    return None


def _take_in(held: HeldState, message: tuple[Any, ...]) -> None:
    match message:
        case "hold", key, path, description:
            with contextlib.suppress(OSError):  # the agent has freed it again, or has died
                held.slots[key] = held.slots[key][0] if key in held.slots else open(path, "rb"), description  # noqa: SIM115
        case "records", origin, records, stored:
            known = held.records.get(origin, {}) | dict(records)
            held.records[origin] = {iteration: each for iteration, each in known.items() if iteration > stored}
        case "free", keys, generations:
            for key in held.slots.keys() & keys:
                held.slots.pop(key)[0].close()
            for origin in [origin for origin in held.records if origin[0] in generations]:
                del held.records[origin]


def _wait_for_the_loss(listener: socket.socket, agent: Connection, password: bytes, held: HeldState) -> bool:
    """Take in the agent's messages until the driver is lost. Return False if the driver dismisses this rescuer."""
    line: socket.socket | None = None
    while line or not agent.closed:  # where the driver never got through, only the agent's end tells of its loss
        ready = wait([line or listener, *([] if agent.closed else [agent])])
        if agent in ready:
            try:
                _take_in(held, agent.recv())
            except (EOFError, OSError):
                agent.close()
        elif line:
            with contextlib.suppress(OSError):
                return line.recv(1) != _DISMISSAL
            return True
        elif line := _accept_the_driver(listener, password):
            listener.close()
    return True


def _serve(listener: socket.socket, agent: Connection) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):  # whoever ends the node's Ray may send these to all
        signal.signal(number, signal.SIG_IGN)
    agent_pid, password, paths, rescue = agent.recv()
    agent.send(os.getpid())
    held = HeldState({}, {})
    if not _wait_for_the_loss(listener, agent, password, held):
        return
    with contextlib.suppress(EOFError, OSError):
        if not agent.closed:
            os.kill(agent_pid, signal.SIGKILL)  # its fork server ends with it, and the ranks with that
        while True:
            _take_in(held, agent.recv())
    sys.path[:] = paths
    pickle.loads(rescue)(held)


if __name__ == "__main__" and not os.fork():  # the parent exits, since Ray kills the children of a worker that ends
    _serve(socket.socket(fileno=int(sys.argv[1])), Connection(int(sys.argv[2])))
