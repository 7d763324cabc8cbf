"""A process that imports torch and DeepSpeed once and forks ranks, so that a new rank is up at once.

`multiprocessing`'s own fork server would not do: it imports its owner's main module, and so Ray, into every
child, and it serves only its owner, while this one outlives the rank groups that use it.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import os
import pkgutil
import select
import signal
import socket
import struct
import subprocess
import sys
import traceback
import uuid
from collections.abc import Iterable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

COMMAND = (sys.executable, "-P", "-m", __name__)
_NUMBER = struct.Struct("i")
_PR_SET_PDEATHSIG = 1
_TAKE_OVER = b"t"
_OFFERS_VARIABLE = "PACKTRAIN_FORK_SERVERS"
_OFFER = "fork-server-for-{}"
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # torch reads the first that is set
_PRELOAD = (
    "torch",
    "torch._dynamo",
    *(f"packtrain_models.layers.{name}" for name in ("decoder", "attention", "mlp", "norm", "gates")),
    "packtrain_models.files.weights",
    "packtrain.node.probe",
    "packtrain.node.rank_process",
    "packtrain.trainer.between_generations",
)
# Importing DeepSpeed may start CUDA, which a forked child then cannot use; there each rank imports it itself.
TRAINER_MODULES = ("packtrain.trainer.main", "packtrain.trainer.deepspeed.late_imports")
# Small blocks that stay on the heap keep the freed activations around them from merging, so a CPU rank would grow with
# each iteration. They are the plans that oneDNN and torch keep for 1,024 shapes of product, of which packed
# micro-batches always bring new ones, and the freed blocks that glibc holds back for quick reuse.
_AGAINST_FRAGMENTATION = {
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "32",
    "LRU_CACHE_CAPACITY": "32",
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


def with_cuda_defaults(environment: dict[str, str]) -> dict[str, str]:
    """Return the environment with the defaults for a GPU rank added. Whatever the user has set stays as it is."""
    # A product can fill the whole card, and a collective of ordinary priority would then start only after it.
    defaults = {"TORCH_NCCL_HIGH_PRIORITY": "1"}
    # torch would end a healthy rank's process when a peer dies. The rank aborts its communicators itself instead.
    result = defaults | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"} | environment
    if not result.get("CUDA_VISIBLE_DEVICES"):
        result.pop("CUDA_VISIBLE_DEVICES", None)
    # Packed micro-batches bring ever new sizes, which would fragment segments of a fixed size.
    name = next((each for each in _ALLOCATOR_VARIABLES if result.get(each)), _ALLOCATOR_VARIABLES[0])
    stated = [option for option in result.get(name, "").split(",") if option]
    if not any(option.strip().startswith(("expandable_segments", "backend")) for option in stated):
        result[name] = ",".join([*stated, "expandable_segments:True"])
    return result


class ForkServer:
    """A handle on a fork server. The server ends with the process that made it, and its children end with it."""

    def __init__(self, device: str, further_modules: Iterable[str] = (), paths: Iterable[str] = ()) -> None:
        """Start the server. It imports from `paths`, which are by default those of this process."""
        self._device = device
        self.address = f"\0packtrain-{uuid.uuid4().hex}"
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(path for path in paths or sys.path if path and "ray/thirdparty" not in path),
            "DS_ACCELERATOR": device,
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            "OMP_NUM_THREADS": "1",  # no thread pool may exist at a fork; each rank sets its own count
            "THP_MEM_ALLOC_ENABLE": "1",
        }
        environment.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        if device == "cpu":
            environment = _AGAINST_FRAGMENTATION | environment | {"CUDA_VISIBLE_DEVICES": ""}
        else:
            environment = with_cuda_defaults(environment)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self.address)
            listener.listen(128)
            command = [*COMMAND, device, str(listener.fileno()), *further_modules]
            self._process = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=2, pass_fds=[listener.fileno()], process_group=0
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def offered_in(self, folder: Path) -> ForkServer:
        """Let one process that this one starts from now on take the server over, with `take_or_start`."""
        os.environ[_OFFERS_VARIABLE] = str(folder)
        (folder / _OFFER.format(self._device)).write_text(self.address)
        return self


class TakenForkServer:
    """A handle on a fork server that another process has started. The server also ends with this process."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._ownership = socket.socket(socket.AF_UNIX)
        self._ownership.connect(address)
        self._ownership.sendall(_TAKE_OVER)

    @property
    def alive(self) -> bool:
        return not wait([self._ownership], 0)


def take_or_start(device: str) -> ForkServer | TakenForkServer:
    """Take over the server that this node has started ahead of time, if it is still on offer, or else start one."""
    with contextlib.suppress(KeyError, OSError):
        offer = Path(os.environ[_OFFERS_VARIABLE], _OFFER.format(device))
        address = offer.read_text()
        offer.unlink()  # only one process succeeds in this
        return TakenForkServer(address)
    return ForkServer(device)


class Child:
    """A forked process that runs `entry(link, descriptors, *arguments)`. It dies when this object is closed."""

    def __init__(
        self, address: str, entry: str, arguments: tuple[Any, ...], descriptors: tuple[int, ...] = (), output: int = 2
    ) -> None:
        self.control = socket.socket(socket.AF_UNIX)  # it becomes readable when the process has ended
        ours, theirs = socket.socketpair()
        self.link = Connection(ours.detach())
        with theirs:
            self.control.connect(address)
            socket.send_fds(self.control, [b"."], [theirs.fileno(), output, *descriptors])
        pid = self._number()
        if pid is None:
            raise ConnectionError("the fork server ended; its error is in the log")
        self.pid = pid
        self.link.send((entry, arguments))

    def _number(self) -> int | None:
        with contextlib.suppress(OSError, struct.error):
            return _NUMBER.unpack(self.control.recv(_NUMBER.size, socket.MSG_WAITALL))[0]
        return None

    def ending(self) -> str:
        """Describe how the process ended. Call it once its link has closed."""
        if not self.has_ended(2):  # a GPU's driver can take long to let a process go
            return "is ending"
        code = self._number()
        if code is None:
            return "ended with its fork server"
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self.control.shutdown(socket.SHUT_WR)

    def has_ended(self, patience: float) -> bool:
        """Wait up to `patience` seconds, and return whether the process is gone and its memory free."""
        return bool(wait([self.control], patience))

    def close(self, patience: float = 10.0) -> None:
        self.kill()
        self.has_ended(patience)
        self.control.close()
        self.link.close()


def serve(listener: socket.socket) -> NoReturn:
    wake, waker = socket.socketpair()
    waker.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker.fileno())
    children: dict[int, socket.socket] = {}
    doomed: set[int] = set()
    while True:
        watched: list[Any] = [0, listener, wake, *(each for pid, each in children.items() if pid not in doomed)]
        ready = select.select(watched, [], [])[0]
        if 0 in ready:
            os._exit(0)
        for pid in [pid for pid, control in children.items() if control in ready]:
            doomed.add(pid)
            os.kill(pid, signal.SIGKILL)
        if wake in ready:
            wake.recv(4096)
            for pid in list(children):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    doomed.discard(pid)
                    with contextlib.suppress(OSError):
                        os.killpg(pid, signal.SIGKILL)  # whatever it started, such as compile workers
                    with contextlib.suppress(OSError), children.pop(pid) as control:
                        control.sendall(_NUMBER.pack(os.waitstatus_to_exitcode(status)))
        if listener in ready:
            control = listener.accept()[0]
            user = struct.unpack("3i", control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
            request, descriptors = socket.recv_fds(control, 1, 8)[:2] if user == os.getuid() else (b"", [])
            if request == _TAKE_OVER:
                os.dup2(control.fileno(), 0)  # it takes the place of the pipe whose end ends this server
            if not descriptors:
                control.close()
                continue
            if not (pid := os.fork()):
                for inherited in (listener, wake, waker, control, *children.values()):
                    inherited.close()
                _run_child(descriptors)
            children[pid] = control
            for descriptor in descriptors:
                os.close(descriptor)
            with contextlib.suppress(OSError):
                control.sendall(_NUMBER.pack(pid))


def _run_child(descriptors: list[int]) -> NoReturn:
    status = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or the server would seem alive for as long as its children are
        link = Connection(descriptors[0])
        os.dup2(descriptors[1], 1)  # standard output is for results; what libraries print is not
        os.dup2(descriptors[1], 2)
        entry, arguments = link.recv()
        pkgutil.resolve_name(entry)(link, descriptors[2:], *arguments)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)


def preload(modules: Iterable[str]) -> None:
    gc.disable()
    sys.modules["mlflow"] = None  # type: ignore[assignment]  # or DeepSpeed spends seconds importing it
    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # DeepSpeed collects garbage often while it starts; this spares it the libraries' objects
    gc.enable()


def modules_for(device: str) -> tuple[str, ...]:
    return _PRELOAD + (TRAINER_MODULES if device == "cpu" else ())


if __name__ == "__main__":
    preload([*modules_for(sys.argv[1]), *sys.argv[3:]])
    serve(socket.socket(fileno=int(sys.argv[2])))
