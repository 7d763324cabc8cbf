"""All of a layout's ranks on this machine, without Ray: no snapshots, no restarts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from packtrain.errors import RunError
from packtrain.layout.devices import cpu_share
from packtrain.node.fork_server import Child, ForkServer, TakenForkServer
from packtrain.node.host import interface_variables
from packtrain.node.launch import Launch, RankSpec
from packtrain.node.messages import Done, Failure, FailureKind
from packtrain.node.processes import RankProcesses, listening_socket


def describe_node(server: ForkServer | TakenForkServer, device: str) -> dict[str, Any]:
    """Return this node's facts as a rank would find them. This waits until the fork server is ready."""
    with contextlib.closing(Child(server.address, "packtrain.node.probe:describe", (device,))) as child:
        try:
            answer = child.link.recv()
        except (EOFError, ConnectionError):
            answer = f"its process {child.ending()}"
    if isinstance(answer, str):
        raise RunError(f"looking at its devices failed: {answer}")
    return answer


def start_locally(
    server: ForkServer,
    node: dict[str, Any],
    launch: Launch,
    tokens_root: Path,
    inputs: Mapping[str, Path],
    ranks: RankProcesses | None = None,
) -> RankProcesses:
    """Start all ranks of a launch, in new processes or in the idle ones of `ranks`."""
    ranks = ranks or RankProcesses()
    size = launch.plan.layout.world_size
    threads, flops = cpu_share(node, node["cores"], size, None)
    with listening_socket("127.0.0.1") as listener:
        loopback = interface_variables("lo")
        specs = [
            RankSpec(
                rank=rank,
                store=listener.getsockname(),
                tokens_root=tokens_root,
                inputs=inputs,
                device_index=rank,
                threads=threads,
                core_flops=flops,
                environment=loopback,
            )
            for rank in range(size)
        ]
        ranks.start(server.address, launch, specs, listener)
    return ranks


def messages_of(ranks: RankProcesses) -> Iterator[Any]:
    """Yield the messages of every rank, until all ranks are done."""
    size = len(ranks.pids)
    try:
        done = 0
        failures: list[Failure] = []
        while done + len(failures) < size:
            for _, message in ranks.receive(None):
                done += isinstance(message, Done)
                if not isinstance(message, Failure):
                    yield message
                elif message.kind in (FailureKind.COLLECTIVE, FailureKind.NETWORK):
                    failures.append(message)
                else:
                    raise RunError(f"{message}\n{message.detail}".strip())
        if failures:
            raise RunError(f"rank {failures[0].rank} failed: {failures[0].cause}")
    finally:
        ranks.close()
