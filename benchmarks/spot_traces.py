"""Traces of spot nodes that come and go: read one from a file, make one from a seed, or scale one down.

A trace's file has a line `MILLISECONDS,add,NODE` or `MILLISECONDS,remove,NODE` for each event, in the order of time.
That is the format of the EC2 traces that were published with Bamboo (github.com/uclasystem/bamboo).

    trace = read_trace("p3-trace.csv")
    small = scaled_down(trace, start=2000, seconds=600, most_nodes=4)
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

# A seeded trace follows these figures of the p3 trace, which has 163 changes in 11.4 hours on 10 to 32 nodes.
SECONDS_BETWEEN_CHANGES = 250.0
_MEAN_NODES_IN_A_CHANGE = 2.0  # so that half of all changes take or bring several nodes


class NodeEvent(NamedTuple):
    seconds: float  # since the trace began; the nodes that are added at 0 are the first cluster
    kind: Literal["add", "remove"]
    node: str


def read_trace(path: str | Path) -> list[NodeEvent]:
    """Read a trace's file, and refuse a line that does not follow from those before it."""
    trace: list[NodeEvent] = []
    present = set[str]()
    for number, line in enumerate(Path(path).read_text().splitlines(), 1):
        match [field.strip() for field in line.split(",")]:
            case [""]:
                continue
            case [milliseconds, ("add" | "remove") as kind, node] if milliseconds.isdecimal() and node:
                event = NodeEvent(int(milliseconds) / 1000, kind, node)
            case _:
                raise ValueError(f"{path}, line {number}: expected a line such as `60000,add,node7`, not {line!r}")
        if trace and event.seconds < trace[-1].seconds:
            raise ValueError(f"{path}, line {number}: its time is earlier than the line before; sort the lines")
        if (node in present) == (kind == "add"):
            raise ValueError(f"{path}, line {number}: {node} is {'already' if kind == 'add' else 'not'} in the cluster")
        present ^= {node}
        trace.append(event)
    if not trace:
        raise ValueError(f"{path} has no events")
    return trace


def seeded_trace(seed: int, hours: float = 11.4, fewest_nodes: int = 10, most_nodes: int = 32) -> list[NodeEvent]:
    """Make a trace that resembles the p3 trace. Its changes fall on whole minutes, and any node may go next."""
    draw = random.Random(seed)
    names = (f"node{number}" for number in itertools.count(1))
    present = list(itertools.islice(names, (fewest_nodes + most_nodes + 1) // 2))
    trace = [NodeEvent(0.0, "add", name) for name in present]
    is_loss = False
    for minute in range(1, int(hours * 60) + 1):
        if draw.random() > 60 / SECONDS_BETWEEN_CHANGES or fewest_nodes == most_nodes:
            continue
        # Losses come in waves, and so do arrivals. A fuller cluster is the likelier to lose nodes.
        fullness = (len(present) - fewest_nodes) / (most_nodes - fewest_nodes)
        if fullness in (0, 1) or draw.random() < 0.6:
            is_loss = draw.random() < (fullness if fullness in (0, 1) else 0.15 + 0.55 * fullness)
        count = 1
        while draw.random() > 1 / _MEAN_NODES_IN_A_CHANGE:
            count += 1
        if is_loss:
            changed = draw.sample(present, min(count, len(present) - fewest_nodes))
            present = [name for name in present if name not in changed]
        else:
            changed = list(itertools.islice(names, min(count, most_nodes - len(present))))
            present += changed
        trace += (NodeEvent(60.0 * minute, "remove" if is_loss else "add", name) for name in changed)
    return trace


def changes(trace: Sequence[NodeEvent]) -> list[list[NodeEvent]]:
    """Group the events that happen at the same moment. The first cluster is no change, and is left out."""
    return [list(events) for seconds, events in itertools.groupby(trace, lambda event: event.seconds) if seconds]


def nodes_at(trace: Sequence[NodeEvent], seconds: float) -> list[str]:
    """Return the cluster's nodes after all events up to this time, the oldest first."""
    present: list[str] = []
    for event in itertools.takewhile(lambda event: event.seconds <= seconds, trace):
        present.append(event.node) if event.kind == "add" else present.remove(event.node)
    return present


def scaled_down(
    trace: Sequence[NodeEvent],
    start: float,
    seconds: float,
    most_nodes: int,
    fewest_nodes: int = 1,
    seconds_between_changes: float = 60.0,
) -> list[NodeEvent]:
    """Cut a stretch from `start` on, and return it as a trace of `seconds` on a cluster of a few nodes.

    The changes keep their order and their relative times, and come `seconds_between_changes` apart on average.
    A change of several nodes becomes one of two nodes, and a change of one node stays that. A change is cut short
    where it would leave the range of sizes, and is left out if nothing remains of it. The lost nodes keep their place
    in the order of age: if the trace loses its oldest node, so does the small cluster.
    """
    names = (f"node{number}" for number in itertools.count(1))
    largest = max(itertools.accumulate(1 if event.kind == "add" else -1 for event in trace))
    size = max(round(most_nodes * len(nodes_at(trace, start)) / largest), fewest_nodes)
    first = list(itertools.islice(names, size))
    wanted = round(seconds / seconds_between_changes) - 1  # the time after the last change counts too
    later = _small_changes(trace, start, list(first), names, fewest_nodes, most_nodes)
    *kept, after_the_end = list(itertools.islice(later, wanted + 1)) or [[]]
    if len(kept) < wanted or not after_the_end:
        raise ValueError(f"the trace has too few changes after {start:.0f} s; start earlier, or ask for fewer seconds")
    speed = (after_the_end[0].seconds - start) / seconds
    events = (event._replace(seconds=(event.seconds - start) / speed) for change in kept for event in change)
    return [*(NodeEvent(0.0, "add", name) for name in first), *events]


def _small_changes(
    trace: Sequence[NodeEvent], start: float, present: list[str], names: Iterator[str], fewest: int, most: int
) -> Iterator[list[NodeEvent]]:
    """Yield what each change after `start` does to the small cluster that begins with the nodes in `present`."""
    large = nodes_at(trace, start)
    for change in changes([event for event in trace if event.seconds > start]):
        small = []
        lost = [event for event in change if event.kind == "remove" and event.node in large]
        for event in lost[: min(2, len(present) - fewest)]:
            small.append(event._replace(node=present.pop(large.index(event.node) * len(present) // len(large))))
        for event in [event for event in change if event.kind == "add"][: min(2, most - len(present))]:
            present.append(next(names))
            small.append(event._replace(node=present[-1]))
        large = nodes_at(trace, change[0].seconds)
        if small:
            yield small
