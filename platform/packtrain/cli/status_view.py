"""What `packtrain status` shows. Everything from the run is plain Text, so that no name is read as markup."""

from __future__ import annotations

import statistics
import time
from datetime import timedelta
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from packtrain.layout.ranks import Layout
from packtrain.metrics.fields import describe_task
from packtrain.metrics.rank_figures import ranks_of
from packtrain.metrics.records import Record
from packtrain.runs.liveness import LIVE_STATES
from packtrain.runs.records.device_time import describe_device_hours
from packtrain.sdk.run import Run
from packtrain.text.printable import printable, printable_lines

_RECENT = 40
_EVENTS = 6
_RANKS = 16
_LIVE = (*LIVE_STATES, "pending")
_BLOCKS = "▁▂▃▄▅▆▇█"


def headline(status: dict[str, Any]) -> str:
    text = f"{status['state']} at iteration {status.get('iteration')}"
    text += f" of {status['iterations']}" if status.get("iterations") else ""
    text += f", best checkpoint {status['best_checkpoint']}" if status.get("best_checkpoint") else ""
    return f"{text}: {status['error']}" if status.get("error") else text


def watch(run: Run, once: bool) -> None:
    """Show a run's status: on a terminal, live until the run ends or Ctrl-C, and anywhere else once."""
    console = Console(highlight=False)
    status = run.status()
    if once or not console.is_terminal or status["state"] not in _LIVE:
        print(printable_lines(headline(status)), flush=True)
        console.print(Group(*_details(run, status)))
        return
    with Live(console=console, auto_refresh=False) as live:
        while True:
            live.update(Group(Text(printable_lines(headline(status)), "bold"), *_details(run, status)), refresh=True)
            if status["state"] not in _LIVE:
                return
            try:
                time.sleep(run._refresh_seconds)
            except KeyboardInterrupt:
                return
            status = run.status()


def _details(run: Run, status: dict[str, Any]) -> list[RenderableType]:
    latest = run._latest(_RECENT, _EVENTS)
    parts = list[RenderableType]()
    if records := latest["records"]:
        parts += [_overview(records, status, latest.get("seconds_left")), Text(), _ranks(records[-1]), Text()]
    events = Table.grid(padding=(0, 2))
    for event in latest["events"]:
        when = time.strftime("%H:%M:%S", time.localtime(event["time"]))
        about = event.get("cause") or (f"iteration {event['iteration']}" if "iteration" in event else "")
        about = f"rank {event['rank']}, {event['slowdown']}x slower" if event["event"] == "straggler" else about
        events.add_row(Text(when, "dim"), Text(event["event"]), Text(printable(_first_and_last_line(about))))
    return [*parts, events]


def _first_and_last_line(text: object) -> str:
    first, *rest = str(text).split("\n")
    return " ".join([first, *rest[-1:]])


def _overview(records: list[Record], status: dict[str, Any], seconds_left: float | None) -> Table:
    last = records[-1]
    table = Table.grid(padding=(0, 2))
    total = max(status.get("iterations") or 0, last["iteration"])
    keys = "world_size", "global_batch_size", "seq_len"
    alike = [each for each in records if each["tokens"] and all(each.get(key) == last.get(key) for key in keys)]
    seconds = statistics.median(each["iteration_ms"] / 1000 for each in alike or [last])
    progress = Table.grid(padding=(0, 1))
    progress.add_row(ProgressBar(total, last["iteration"], width=_RECENT), f"{last['iteration'] / total:.1%}")
    if status.get("iterations"):
        table.add_row("progress", progress)
    if status["state"] == "running":
        left = "not known yet," if seconds_left is None else timedelta(seconds=round(seconds_left))
        table.add_row("time left", f"{left} at {seconds:.3g} s an iteration; last one {_ago(last['time'])} ago")
    loss = "not finite" if last["loss"] is None else f"{last['loss']:.4f}"
    table.add_row("loss", f"{loss}  {_sparkline([record['loss'] for record in records])}")
    for name, scores in (status.get("tasks") or {}).items():
        table.add_row("task", Text(printable(describe_task(name, scores))))
    speed = f"{last['tokens_per_s']:,.0f} tokens/s, {last['tokens_per_s_per_device']:,.0f} a device"
    table.add_row("throughput", speed + (f", MFU {last['mfu']:.1%}" if last["mfu"] else ""))
    table.add_row("layout", f"{Layout.of_record(last)} = {last['world_size']} ranks")
    if "device_hours" in status:
        table.add_row("used", describe_device_hours(status))
    if last.get("max_expert_load"):
        load = f"the busiest has {last['max_expert_load']:.2f}x the mean load, and {last['idle_experts']:,} are idle"
        table.add_row("experts", load)
    return table


def _ago(moment: float) -> timedelta:
    return timedelta(seconds=max(round(time.time() - moment), 0))


def _sparkline(values: list[float | None]) -> str:
    known = [value for value in values if value is not None]
    low = min(known, default=0)
    span = (max(known, default=0) - min(known, default=0)) or 1
    return "".join("!" if value is None else _BLOCKS[round((value - low) / span * 7)] for value in values)


def _ranks(record: Record) -> Table:
    ranks = ranks_of(record)
    table = Table(box=None, pad_edge=False)
    if len(ranks) > _RANKS:
        table.caption = f"the {_RANKS} slowest of {len(ranks)} ranks"
        ranks = sorted(ranks, key=lambda rank: rank["matmul_tflops"] or 0)[:_RANKS]
    for name in ("rank", "node", "tokens/s", "compute ms", "matmul TFLOP/s", "peak GiB"):
        table.add_column(name, justify="right")
    for rank in ranks:
        table.add_row(
            str(rank["rank"]),
            Text(printable(rank["node"][:8])),
            f"{rank['tokens_per_s']:,.0f}",
            f"{rank['compute_ms']:,.1f}",
            f"{rank['matmul_tflops'] or 0:.3g}",
            f"{rank['peak_memory_bytes'] / 2**30:.2f}",
        )
    return table
