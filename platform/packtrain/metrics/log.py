"""The run's log: a line an iteration, compact for a person or under Megatron's labels, and a progress bar."""

from __future__ import annotations

import math
import shutil
import sys
import time
from collections.abc import Callable
from typing import IO

from rich.console import Console

from packtrain.errors import InputError
from packtrain.metrics.compact import CompactTable, progress_line
from packtrain.metrics.fields import (
    completions_of,
    describe_task,
    expert_metrics,
    objective_metrics,
    step_metrics,
    task_scores,
)
from packtrain.metrics.records import Record
from packtrain.metrics.terminal import OutputQueue, unbuffered
from packtrain.text.credentials import redact
from packtrain.text.printable import printable_lines
from packtrain.text.progress import Task, bar_hidden

STYLES = ("auto", "compact", "full")
_PROGRESS_SECONDS = 2.0


def _has_no_perplexity(record: Record) -> bool:
    """Return whether a validation has no perplexity at all, as with an objective other than cross-entropy.

    A loss that is not finite does have a perplexity, which is not finite either.
    """
    return record["validation_perplexity"] is None and (record["validation_loss"] is not None or "pairs" in record)


def _is_read_by_a_person(stream: IO[str]) -> bool:
    return type(stream).__module__.startswith("ipykernel") or getattr(stream, "isatty", bool)()


def iteration_line(record: Record, iterations: int | None) -> str:
    def number(key: str) -> float:
        return math.nan if record[key] is None else record[key]

    fields = {
        "consumed samples:": record["consumed_samples"],
        "elapsed time per iteration (ms):": f"{record['iteration_ms']:.1f}",
        "average overall token/sec :": f"{record['tokens_per_s']:.1f}",
        "average token/sec/GPU :": f"{record['tokens_per_s_per_device']:.1f}",
        "learning rate:": f"{record['lr']:.3E}",
        "global batch size:": record["global_batch_size"],
        "lm loss:": f"{number('loss'):.6E}",
        "loss scale:": f"{record['loss_scale']:.1f}",
        "grad norm:": f"{number('grad_norm'):.3f}",
        "number of skipped iterations:": record["skipped_iterations"],
        "number of nan iterations:": record["nan_iterations"],
        "TFLOP/s/GPU:": f"{record['tflops_per_device']:.4g}",
        "MFU:": "unknown" if record["mfu"] is None else f"{record['mfu']:.1%}",
        "peak memory (GiB):": f"{record['peak_memory_bytes'] / 2**30:.2f}",
    }
    metrics = objective_metrics(record)
    fields |= {f"{name.replace('_', ' ')}:": f"{number(name):.4g}" for name in (*metrics, *expert_metrics(record))}
    # A step's own metric may have the name of a field above, and must not replace that.
    labelled = [
        *fields.items(),
        *((f"{name}:", f"{math.nan if value is None else value:.4g}") for name, value in step_metrics(record).items()),
    ]
    line = f"iteration {record['iteration']}/ {iterations or '-'} |" + "".join(f" {k} {v} |" for k, v in labelled)
    if "validation_loss" in record:
        line += f"\nvalidation after {record['iteration']} | loss: {number('validation_loss'):.6E} |"
        shown = metrics if _has_no_perplexity(record) else ["perplexity", *metrics]
        line += "".join(f" {name.replace('_', ' ')}: {number(f'validation_{name}'):.4g} |" for name in shown)
    return line


class Log:
    """The run's log. Lines go to `stream` (standard output by default), and the progress bar to standard error.

    No call waits for either.

    Use it in a `with`, whose end does wait, as long as the output advances.
    """

    def __init__(self, stream: IO[str] | None = None, quiet: bool = False, style: str = "auto", every: int = 1) -> None:
        if style not in STYLES:
            raise InputError(f"the log's style {style} is unknown; use one of {', '.join(STYLES)}")
        if type(every) is not int or every < 1:
            raise InputError(f"the log's interval is {every}; make it 1 or more iterations")
        is_compact = style == "compact" or (style == "auto" and _is_read_by_a_person(stream or sys.stdout))
        self._table = CompactTable(shutil.get_terminal_size().columns) if is_compact else None
        self._every = every
        self._shown_iteration: int | None = None
        self._progress_shown_at = -math.inf
        self.report_url: str | None = None  # of the live report
        self._stream = unbuffered(stream or sys.stdout)
        self._quiet = quiet
        self._output = OutputQueue()
        self.mirror: Callable[[str], None] | None = None  # also gets each line
        self._errors = unbuffered(sys.stderr)
        self._has_bar = Console(file=self._errors).is_terminal and not quiet
        self._bar: Task | None = None
        self._name = ""

    def __enter__(self) -> Log:
        return self

    def __exit__(self, *_: object) -> None:
        self.end_bar()
        self._output.flush()

    def line(self, text: str) -> None:
        text = printable_lines(redact(text))
        if self.mirror:
            self.mirror(text)
        self._show(text)

    def iteration(self, record: Record, iterations: int | None, done: float | None, seconds_left: int | None) -> None:
        """Log an iteration if it is at the interval, is the first or the last, or has a validation."""
        is_due = record["iteration"] % self._every == 0 or record["iteration"] == iterations
        was_validated = "validation_loss" in record or task_scores(record) or completions_of(record)
        if is_due or was_validated or self._shown_iteration is None:
            self._shown_iteration = record["iteration"]
            full = printable_lines(iteration_line(record, iterations))
            if self.mirror:
                self.mirror(full)
            compact = self._table and "\n".join(self._table.lines(record, iterations, done, seconds_left))
            self._show(printable_lines(compact or full))
        for name, scores in task_scores(record).items():
            self.line(f"task {describe_task(name, scores)}")

    def progress(self, record: Record, iterations: int | None, done: float | None, seconds_left: int | None) -> None:
        """Follow an iteration's full line with a short one that has the time left, at most every two seconds."""
        is_due = time.monotonic() - self._progress_shown_at > _PROGRESS_SECONDS or record["iteration"] == iterations
        if is_due and self._shown_iteration == record["iteration"] and not self._table:
            self._progress_shown_at = time.monotonic()
            report = f"; report: {self.report_url}" if self.report_url else ""
            self.line(progress_line(record, iterations, done, seconds_left) + report)

    def _show(self, text: str) -> None:
        if not self._quiet:
            self._output.put(lambda: self._print(text))

    def bar(self, name: str, done: float, total: float) -> None:
        if not self._has_bar:
            return
        if self._bar is None or name != self._name:
            self.end_bar()
            self._bar, self._name = Task(name, total, done, delay=0, stream=self._errors), name
        self._bar.done, self._bar.total = done, total

    def end_bar(self) -> None:
        if self._bar:
            self._output.put(self._bar.close)
        self._bar = None

    def _print(self, text: str) -> None:
        if self._output.dropped:
            text = f"(the output was blocked, and some lines were dropped)\n{text}"
            self._output.dropped = 0
        with bar_hidden():
            self._stream.write(f"{text}\n")
            self._stream.flush()
