"""One driver at a time may write a run."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket
import threading
import time
import uuid
from typing import IO, Any

import psutil

from packtrain.errors import InputError, RunError
from packtrain.forks import close_in_forks
from packtrain.storage.location import Location

RENEW_SECONDS = 2.0
LEASE_SECONDS = 20.0
_SETTLE_SECONDS = 1.0
_RELEASE_SECONDS = 5.0


def _this_process_space() -> str:
    """Identify the space in which this process's id has a meaning: one boot of one host, in one container."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"


def describe_process(pid: int) -> dict[str, Any]:
    """Describe a process of this machine, so that `is_alive` can later tell it from any other."""
    return {"pid": pid, "started": psutil.Process(pid).create_time(), "space": _this_process_space()}


def is_alive(holder: dict[str, Any]) -> bool | None:
    """Return whether a process that `describe_process` described is alive, or None where this one cannot tell."""
    if holder["space"] != _this_process_space():
        return None
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(holder["pid"])
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - holder["started"]) < 2
    return False


class RunLock:
    """A file lock, which the system frees when its holder dies; where there are no locks, a lease that runs out."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._record = folder / "driver.json"
        self._lock_file: IO[bytes] | None = None
        self._released = threading.Event()
        self._confirmed = 0.0
        self._loss: str | None = None
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self.earlier_lease_until = 0.0  # the time by which the holder before this one had been lost, if it was
        self.token = uuid.uuid4().hex
        self.holder = {"token": self.token, "host": socket.gethostname(), **describe_process(os.getpid())}

    def __enter__(self) -> RunLock:
        if not self._take_lock():
            self._wait_out_lease()
        self.earlier_lease_until = (_read(self._record) or {}).get("renewed", 0.0) + LEASE_SECONDS
        self._write()
        if self._lock_file is None:
            time.sleep(_SETTLE_SECONDS)  # of two drivers that start together, the later write wins
            if (other := _read(self._record)) and other["token"] != self.token:
                raise self._taken(other)
        self._confirmed = time.monotonic()
        self._folder.guard_writes(self.confirm)
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join(_RELEASE_SECONDS)  # it removes the record, unless the storage is away
        self._folder.guard_writes(None)
        if self._lock_file:
            self._lock_file.close()

    def check(self) -> None:
        """Raise if the lock is known to be lost. It does no I/O."""
        if self._loss:
            raise RunError(self._loss)

    def confirm(self) -> None:
        """Raise unless this driver still holds the folder. Call it before every write there."""
        if self._lock_file:
            self._loss = self._loss or self._moved(self._lock_file)
        elif time.monotonic() - self._confirmed > LEASE_SECONDS / 4:  # it may have been cut off
            self._compare_tokens()
        self.check()

    def _moved(self, lock_file: IO[bytes]) -> str | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat(os.stat((self._folder / ".lock").path), os.fstat(lock_file.fileno())):
                return None
        now_at = os.readlink(f"/proc/self/fd/{lock_file.fileno()}")
        if not os.path.exists(now_at):
            return f"{self._folder} was deleted during the run; this driver stops without writing more"
        return (
            f"{self._folder} was moved to {os.path.dirname(now_at)} during the run; continue from its last "
            f"checkpoint with `packtrain train {os.path.dirname(now_at)}/recipe.yaml`"
        )

    def _compare_tokens(self) -> None:
        holder = _read(self._record)
        if holder is None:
            self._loss = f"{self._record} was removed during the run; this driver stops without writing more"
        elif holder["token"] != self.token:
            self._loss = f"another driver has taken over {self._folder}; this one stops without writing more"

    def _taken(self, holder: dict[str, Any] | None) -> InputError:
        who = f" (process {holder['pid']} on {holder['host']})" if holder else ""
        return InputError(f"another driver is writing {self._folder}{who}; `packtrain stop` it, or change run.dir")

    def _take_lock(self) -> bool:
        if not self._folder.is_local:
            return False
        os.makedirs(self._folder.path, exist_ok=True)
        lock = open((self._folder / ".lock").path, "ab")  # noqa: SIM115
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            lock.close()
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise self._taken(_read(self._record)) from None
            return False
        close_in_forks(lock)
        self._lock_file = lock
        return True

    def _wait_out_lease(self) -> None:
        first = _read(self._record)
        if first is None or (alive := is_alive(first)) is False:
            return
        deadline = time.monotonic() + LEASE_SECONDS  # no two clocks are compared
        while time.monotonic() < deadline:
            if (current := _read(self._record)) is None:
                return
            if alive or current != first:
                raise self._taken(current)
            time.sleep(RENEW_SECONDS / 2)

    def _write(self) -> None:
        self._record.write_json(self.holder | {"renewed": time.time()}, durable=False)

    def _renew(self) -> None:
        """Keep renewing the holder's record until the lock is released.

        With a file lock, this only tells `live_driver` on other hosts that the run goes on.
        """
        while not self._released.wait(LEASE_SECONDS if self._lock_file else RENEW_SECONDS):
            with contextlib.suppress(OSError, RunError):
                asked = time.monotonic()
                if not self._lock_file:
                    self._compare_tokens()
                self._write()
                self._confirmed = asked
        with contextlib.suppress(OSError, RunError):
            self.confirm()
            self._record.remove()


def _read(record: Location) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        return record.read_json()
    return None


def live_driver(folder: Location) -> dict[str, Any] | None:
    holder = _read(folder / "driver.json")
    if holder is None:
        return None
    alive = is_alive(holder)
    return holder if alive or (alive is None and time.time() - holder["renewed"] < 3 * LEASE_SECONDS) else None


def confirmed_driver(folder: Location) -> dict[str, Any] | None:
    """Return the live driver as `live_driver` does, but trust one on another host only once it renews its record.

    That may take 25 s.
    """
    first = live_driver(folder)
    deadline = time.monotonic() + LEASE_SECONDS + 2 * RENEW_SECONDS
    if first is None or is_alive(first):
        return first
    while (current := live_driver(folder)) == first:
        if time.monotonic() > deadline:
            return None
        time.sleep(RENEW_SECONDS / 2)
    return current
