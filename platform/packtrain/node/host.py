"""The cores and memory that this process may really use, inside a container too. Imports no torch."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import json
import os
import platform
import re
import socket
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_TRIMMING_BYTES = 1 << 17  # glibc's default threshold
_MOST_HEAPS = 48  # a rank has fewer threads of its own at once
_CGROUP = Path("/sys/fs/cgroup")


def cpu_quota() -> float | None:
    """Return the container's CPU quota in cores, under either version of cgroups, or None if it has none."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (_CGROUP / name).read_text().split())
            return quota / period if quota > 0 else None
    return None


def allowed_threads() -> int:
    return max(1, min(len(os.sched_getaffinity(0)), int(cpu_quota() or 1 << 30)))


def usable_cores() -> int:
    return min(allowed_threads(), psutil.cpu_count(logical=False) or 1 << 30)


def total_memory() -> int:
    with contextlib.suppress(OSError, ValueError):
        return min(psutil.virtual_memory().total, int((_CGROUP / "memory.max").read_text()))
    return psutil.virtual_memory().total


def describe_cpu() -> dict[str, Any]:
    """Return the CPU's name, its clock, and the widest of torch's vector instructions that it has."""
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = set(fields.get("flags", fields.get("Features", "")).split())
    kinds = {"AVX512": {"avx512vl", "avx512bw", "avx512dq"}, "AVX2": {"avx2", "fma"}, "SVE": {"sve"}, "NEON": {"asimd"}}
    return {
        "cpu": fields.get("model name", platform.machine()),
        "cpu_mhz": float(fields["cpu MHz"]) if "cpu MHz" in fields else None,
        "cpu_has": next((name for name, needed in kinds.items() if needed <= flags), "DEFAULT"),
    }


def stated_threads() -> int | None:
    """Return the user's OMP_NUM_THREADS. Ray sets it to 1 for every job, so there only the job's own setting counts."""
    variables: Mapping[str, str] = os.environ
    if job := os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR"):
        variables = (json.loads(job).get("runtime_env") or {}).get("env_vars") or {}
    stated = variables.get("OMP_NUM_THREADS", "")
    return int(stated) or None if stated.isdecimal() else None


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


def return_freed_memory() -> None:
    """Undo `keep_freed_memory`, give the free pages back, and measure the peak resident memory from now on."""
    with contextlib.suppress(AttributeError):  # another C library
        library = ctypes.CDLL(None)
        library.mallopt(_M_TRIM_THRESHOLD, _TRIMMING_BYTES)
        library.malloc_trim(0)
        _trim_the_heaps_of_ended_threads()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _trim_the_heaps_of_ended_threads() -> None:
    """Shrink the heaps that `malloc_trim` leaves at their full length, which are all but the main thread's.

    A new thread takes over the heap of one that has ended, and shrinks it when it frees a large block.
    """
    all_started = threading.Barrier(_MOST_HEAPS)

    def trim() -> None:
        bytearray(_TRIMMING_BYTES)
        all_started.wait()  # or the next thread would get the same heap

    threads = [threading.Thread(target=trim, daemon=True) for _ in range(_MOST_HEAPS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def is_stopped(pid: int) -> bool:
    """Return whether a signal or a debugger has stopped this process."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def torch_has_cuda() -> bool:
    """Return whether torch was built for GPUs. Reading its version file is seconds quicker than importing it."""
    spec = importlib.util.find_spec("torch")
    text = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    return bool(re.search(r"(?m)^(cuda|hip)\b.*= *['\"]", text))


def interface_of(address: str) -> str | None:
    """Return the name of the network interface that has this address.

    gloo takes the address of the host's name unless it is told an interface, and that is often the wrong one.
    """
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address and each.family != socket.AF_PACKET for each in addresses):
            return name
    return None


def interface_variables(interface: str | None) -> dict[str, str]:
    """Return the environment variables for ranks that Ray reaches over this interface.

    NCCL finds a good interface itself, but never takes loopback.
    """
    if interface is None:
        return {}
    return {"GLOO_SOCKET_IFNAME": interface} | ({"NCCL_SOCKET_IFNAME": "lo"} if interface == "lo" else {})


def use_environment(variables: Mapping[str, str]) -> None:
    """Set these variables in this process, except for a network interface that the user has chosen."""
    chosen = {name for name, value in os.environ.items() if value and name.endswith("_SOCKET_IFNAME")}
    os.environ.update({name: value for name, value in variables.items() if name not in chosen})
