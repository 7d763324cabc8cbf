"""A run folder or a log, cut down to its steady iterations and to the same few figures."""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from packtrain.errors import InputError
from packtrain.metrics.fields import TIMERS
from packtrain.metrics.rank_figures import ranks_of
from packtrain.recipe import yaml_file
from packtrain.recipe.recipe import dotted
from packtrain.runs.folder import RunFolder
from packtrain.runs.records.history import Sampled, column_blocks
from packtrain.runs.records.journal import last_lines, read_lines
from packtrain.storage.location import Location
from packtrain.tools.compare.megatron_log import MegatronLog, read_log

WARM_UP = 2  # iterations after each start
_SLOW_START = 1.2  # an opening iteration that is this much longer than the median is still warming up


@dataclass(frozen=True)
class Measured:
    name: str
    seconds: float  # the median iteration
    scatter: float  # of the iterations' rates, as a share of their median
    tokens: float  # in an iteration
    batch: int
    devices: int
    used: int  # iterations
    dropped: int
    settings: dict[str, Any]  # by recipe key
    environment: dict[str, Any] = field(default_factory=dict)
    from_log: bool = False
    timers: dict[str, float] = field(default_factory=dict)  # seconds in an iteration
    flops_per_token: float | None = None
    mfu: float | None = None
    matmul_flops: float | None = None  # the rate of a typical rank's own products
    notes: tuple[str, ...] = ()

    @property
    def rate(self) -> float:
        """The throughput, in tokens/s for each device."""
        return self.tokens / self.seconds / self.devices

    @property
    def seq_len(self) -> int:
        return round(self.tokens / self.batch)


def steady(iterations: np.ndarray, seconds: np.ndarray, starts: Sequence[int]) -> np.ndarray:
    """Return a mask of the iterations without the warm-up after each start. It always leaves at least one."""
    keep = np.ones(len(seconds), bool)
    usual = np.median(seconds)
    for start in {int(iterations[0]), *starts}:
        at = int(np.searchsorted(iterations, start))
        while at < len(keep) and (
            (start in starts and iterations[at] < start + WARM_UP) or seconds[at] > _SLOW_START * usual
        ):
            keep[at] = False
            at = at + 1
    keep[-1] |= not keep.any()
    return keep


def _relative_spread(rates: np.ndarray) -> float:
    """Estimate the rates' relative standard deviation in a way that a few stalls do not move."""
    return float(1.4826 * np.median(np.abs(rates / np.median(rates) - 1)))


def _batch_of_early_megatron(settings: dict[str, Any]) -> int | None:
    """Work out the global batch size of an early Megatron-LM log, or return None.

    Before it had micro-batches, Megatron-LM logged no samples, and its batch size was one replica's.
    """
    size, devices, tensor = sizes = [settings.get(key, 0) for key in ("batch_size", "devices", "parallel.tensor")]
    return size * devices // tensor if all(isinstance(each, int) and each for each in sizes) else None


def _agreed_devices(location: Location, log: MegatronLog, by_rates: float | None) -> float | None:
    """Return how many devices a log ran on. It has up to three ways to say so; where they differ, none is preferred."""
    sizes = [log.settings.get(f"parallel.{axis}") for axis in ("tensor", "pipeline", "data")]
    sizes += [log.settings.get(key, 1) for key in ("parallel.context", "ds_sequence_parallel_size")]
    counts: dict[str, float] = {f"a world size of {count}": count for count in sorted(log.device_counts)}
    whole = [size for size in sizes if isinstance(size, int)]
    if len(whole) == len(sizes):
        counts[f"parallel sizes that make {math.prod(whole)}"] = math.prod(whole)
    if by_rates:
        counts[f"tokens/s in all and for each GPU that make {by_rates:.0f}"] = by_rates
    if counts and max(counts.values()) > 1.02 * min(counts.values()):
        raise InputError(
            f"{location} disagrees with itself on how many devices it ran on: it has {' and '.join(counts)}; "
            "add --devices, once for all logs or once for each"
        )
    return next(iter(counts.values()), None)


def measure_log(name: str, location: Location, devices: int | None, seq_len: int | None) -> Measured:
    log = read_log(location)
    numbers = sorted(log.iterations)
    for before, after in itertools.pairwise(numbers):
        first = log.iterations[before]
        second = log.iterations[after]
        for total, key in (("consumed_samples", "batch"), ("consumed_tokens", "tokens")):
            if second.get(total, 0) > first.get(total, np.inf):
                second.setdefault(key, (second[total] - first[total]) / (after - before))
    interval = min((after - before for before, after in itertools.pairwise(numbers)), default=1)
    starts = [*log.restarts, *(numbers[:1] if numbers[0] <= interval else ())]
    keep = steady(np.array(numbers), np.array([log.iterations[number]["seconds"] for number in numbers]), starts)
    lines = [log.iterations[number] for number in itertools.compress(numbers, keep)]
    if batches := Counter(line["batch"] for line in lines if "batch" in line):  # it may have been ramping up
        batch = max(batches, key=lambda size: (batches[size], size))
        lines = [line for line in lines if line.get("batch", batch) == batch]
    elif isinstance(
        stated_batch := log.settings.get("batch.global_size") or _batch_of_early_megatron(log.settings), int
    ):
        batch = stated_batch
    else:
        raise InputError(f"{location} has neither `global batch size` nor two lines with `consumed samples`; give more")

    def median(*keys: str, of: Any = lambda value: value) -> float | None:
        values = [of(*(line[key] for key in keys)) for line in lines if set(keys) <= line.keys()]
        return statistics.median(values) if values else None

    stated = {key: value for key, value in log.settings.items() if isinstance(value, int)}
    by_rates = median("rate", "device_rate", of=lambda rate, each: rate / each)
    count = devices or _agreed_devices(location, log, by_rates)
    logged = median("rate", "seconds", of=lambda rate, seconds: rate * seconds / batch)
    if count and not logged:
        logged = median("device_rate", "seconds", of=lambda rate, seconds: rate * count * seconds / batch)
    length = seq_len or median("seq_len") or stated.get("data.seq_len") or median("tokens", of=lambda n: n / batch)
    if missing := [flag for flag, value in (("--devices", count), ("--seq-len", length or logged)) if not value]:
        what = {"--devices": "how many devices it ran on", "--seq-len": "how many tokens a sample has"}
        raise InputError(
            f"{location} does not say {' or '.join(map(what.__getitem__, missing))}; add {' and '.join(missing)}, "
            "once for all logs or once for each"
        )
    notes = []
    by_rate = median("sample_rate", "seconds", of=lambda rate, seconds: rate * seconds)
    if by_rate and abs(by_rate / batch - 1) > 0.05:
        notes.append(
            f"{name} disagrees with itself: its samples/s give a global batch of {by_rate:,.0f}, not {batch:,.0f}."
        )
    if length and logged and abs(logged / length - 1) > 0.02:
        notes.append(
            f"{name} counts {logged:,.0f} tokens a sample, but its samples have {length:,.0f}, "
            f"so its logged tokens/s are {logged / length:.2f}x the ones here."
        )
    times = np.array([line["seconds"] for line in lines])
    length = length or logged or 0
    count = max(round(count or 1), 1)
    seconds = float(np.median(times))
    tokens = max(round(length), 1) * batch
    tflops = median("tflops")
    settings = {key: value for key, value in log.settings.items() if key != "devices"}
    return Measured(
        name=name,
        seconds=seconds,
        scatter=_relative_spread(1 / times),
        tokens=tokens,
        batch=round(batch),
        devices=count,
        used=len(lines),
        dropped=len(numbers) - len(lines),
        settings=settings | {"batch.global_size": round(batch), "data.seq_len": round(length)},
        from_log=True,
        flops_per_token=tflops and tflops * 1e12 * count * seconds / tokens,
        notes=tuple(notes),
    )


def measure_run(name: str, folder: RunFolder) -> Measured:
    sampled = Sampled()
    for block in iteration_blocks(folder):
        sampled.add(block)
    column = sampled.columns
    layouts = [event for _, event in read_lines(folder.events) if event["event"] == "layout"]
    starts = [event["iteration"] for event in layouts]
    shapes = np.stack([column[key] for key in ("tp", "pp", "dp", "world_size", "global_batch_size")], 1)
    kinds, which, counts = np.unique(shapes, axis=0, return_inverse=True, return_counts=True)
    tp, pp, dp, devices, batch = map(int, kinds[counts.argmax()])
    chosen = np.flatnonzero(which.ravel() == counts.argmax())
    chosen = chosen[steady(column["iteration"][chosen], column["iteration_ms"][chosen], starts or [1])]

    def median(key: str) -> float:
        return float(np.median(column[key][chosen].astype(float)))

    settings = read_settings(folder) | {"parallel.tensor": tp, "parallel.pipeline": pp, "parallel.data": dp}
    if "parallel.devices" in settings:
        settings |= _chosen_settings(layouts, int(column["iteration"][chosen][-1]))
    settings |= {"parallel.context": devices // (tp * pp * dp)}
    settings |= {"batch.global_size": batch, "batch.micro_size": round(median("micro_batch_size"))}
    environment = read_environment(folder)
    settings["train.precision"] = environment.pop("precision", settings.get("train.precision"))
    rates = [rank["matmul_tflops"] for record in last_lines(folder.metrics, 20) for rank in ranks_of(record)]
    notes = []
    if sampled.seen > len(shapes):
        notes.append(f"Of the {sampled.seen:,} iterations of {name}, an even draw of {len(shapes):,} counts.")
    if len(kinds) > 1:
        notes.append(f"{name} changed its layout or batch; its commonest, TP{tp} x PP{pp} x DP{dp}, counts.")
    notes += [
        f"In {name}, rank {event['rank']} on node {event['node'][:8]} ran {event['slowdown']}x slower than the rest."
        for _, event in read_lines(folder.events)
        if event["event"] == "straggler"
    ][:3]
    return Measured(
        name=name,
        seconds=median("iteration_ms") / 1000,
        scatter=_relative_spread(column["tokens_per_s"][chosen]),
        tokens=median("tokens"),
        batch=batch,
        devices=devices,
        used=len(chosen),
        dropped=len(column["iteration"]) - len(chosen),
        settings=settings,
        environment=environment,
        timers={timer: median(f"{timer}_ms") / 1000 for timer in TIMERS},
        flops_per_token=median("tflops_per_device") * 1e12 / median("tokens_per_s_per_device"),
        mfu=None if np.isnan(median("mfu")) else median("mfu"),
        matmul_flops=statistics.median(rates) * 1e12 if rates and all(rates) else None,
        notes=tuple(notes),
    )


def iteration_blocks(
    folder: RunFolder, sources: Sequence[str] = (), tasks: Sequence[str] = (), step_metrics: Sequence[str] = ()
) -> Iterator[dict[str, np.ndarray]]:
    block = None
    for block in column_blocks(folder.metrics, sources, tasks, step_metrics):
        yield block
    if block is None:
        raise InputError(f"{folder.location} has no iterations yet; let it train a few first")


def _chosen_settings(layouts: Sequence[dict[str, Any]], iteration: int) -> dict[str, Any]:
    """Return the settings that a run had chosen for this iteration, from its layout events."""
    event: dict[str, Any] = next((each for each in reversed(layouts) if each["iteration"] <= iteration), {})
    keys = "parallel.zero", "parallel.sequence", "memory.recompute", "memory.offload", "memory.offload_activations"
    found = {key: event[name] for key in keys if (name := key.partition(".")[2]) in event}
    return found | {"parallel.expert": event.get("ep", 1)}


def read_settings(folder: RunFolder) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError):
        return dotted(yaml_file.parse_stored(folder.recipe.read(), str(folder.recipe))[0])
    return {}


def read_environment(folder: RunFolder) -> dict[str, Any]:
    """Read a run's environment.json by dotted key, with one value for all nodes.

    That is the lowest number, or the different texts side by side.
    """
    try:
        described = folder.environment.read_json() or {}
    except ValueError:
        raise InputError(f"{folder.environment} is not JSON; restore it, or remove it to go on without") from None
    nodes = [
        dotted({key: value for key, value in node.items() if key not in ("keeper_pid", "gpus")})
        | ({"gpu": node["gpus"][0]["name"]} if node.get("gpus") else {})
        for node in described.pop("nodes", {}).values()
    ]
    for key in dict.fromkeys(key for node in nodes for key in node):
        values = [node[key] for node in nodes if node.get(key) is not None]
        if values and all(isinstance(value, int | float) for value in values):
            described[key] = min(values)
        elif texts := sorted(set(map(str, values))):
            described[key] = ", ".join(texts[:4]) + (f" and {len(texts) - 4} more" if texts[4:] else "")
    return described
