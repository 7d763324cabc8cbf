"""The cores and memory that this process may really use, inside a container too. Imports no torch."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import os
import re
import socket
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1 << 30)
    with contextlib.suppress(OSError, ValueError):
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def free_memory() -> int:
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        stat = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(stat["anon"]) - int(stat["shmem"]))
    return free


def peak_resident_memory() -> int:
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else psutil.Process().memory_info().rss


def keep_freed_memory() -> None:
    """Have glibc reuse blocks of up to 32 MB, its limit, instead of faulting each activation's pages in anew."""
    with contextlib.suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 1 << 25)
        mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


def torch_has_cuda() -> bool:
    """Read from torch's version file, which is seconds quicker than importing it."""
    spec = importlib.util.find_spec("torch")
    text = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    return bool(re.search(r"(?m)^(cuda|hip)\b.*= *['\"]", text))


def interface_of(address: str) -> str | None:
    """gloo takes the address of the host's name unless it is told an interface, and that is often the wrong one."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address and each.family != socket.AF_PACKET for each in addresses):
            return name
    return None
