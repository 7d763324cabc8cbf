"""The log for a person: a table that fits 80 columns, and takes the objective's metrics where there is more room."""

from __future__ import annotations

from collections.abc import Iterator

from packtrain.metrics.fields import expert_metrics, objective_metrics, step_metrics
from packtrain.metrics.records import Record

_ROWS_UNDER_A_HEADER = 20


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _rate(value: float) -> str:
    return f"{value / 1e6:.2f}M" if value >= 1e6 else f"{value / 1e3:.1f}k" if value >= 1e4 else f"{value:,.0f}"


def format_time_left(seconds: int | None) -> str:
    if seconds is None:
        return "-"
    days = seconds // 86400
    hours = seconds // 3600 % 24
    minutes = seconds // 60 % 60
    return f"{days}d {hours:02d}h" if days else f"{hours}:{minutes:02d}:{seconds % 60:02d}"


def progress_line(record: Record, iterations: int | None, done: float | None, seconds_left: int | None) -> str:
    """Return the short line that goes between the full log's long ones, for a person who reads a job's page."""
    reached = f"{record['iteration']:,} of {iterations:,}" if iterations else f"{record['iteration']:,}"
    parts = [
        reached,
        *([] if seconds_left is None else [f"{format_time_left(seconds_left)} left"]),
        f"loss {_figure(record['loss'], '.4f')}",
        *([f"reward {_figure(record['reward'], '.4g')}"] if "reward" in record else []),
        f"{_rate(record['tokens_per_s'])} tokens/s",
        f"{_rate(record['tokens_per_s_per_device'])} on each of {record['world_size']} devices",
        *([] if done is None else [f"{done:.1%} done"]),  # last, since Ray's page greys out what follows a % sign
    ]
    return f"progress: {', '.join(parts)}"


class CompactTable:
    def __init__(self, width: int) -> None:
        self._width = width
        self._rows = 0
        self._validation = "-"

    def lines(
        self, record: Record, iterations: int | None, done: float | None, seconds_left: int | None
    ) -> Iterator[str]:
        """Yield the table's lines for an iteration, with the latest validation loss.

        `done` is the share of the run's tokens that has been trained.
        """
        metrics = objective_metrics(record)
        if "validation_loss" in record:
            self._validation = _figure(record["validation_loss"], ".4f")
        cells = {
            "iteration": (f"{record['iteration']}/{iterations or '-'}", max(2 * len(str(iterations)) + 1, 9)),
            "loss": ("skipped" if record["skipped"] else _figure(record["loss"], ".4f"), 8),
            "validation": (self._validation, 10),
            "lr": (f"{record['lr']:.2e}", 9),
            "tokens/s": (_rate(record["tokens_per_s"]), 9),
            "MFU": (_figure(record["mfu"], ".0%"), 4),
            "done": (_figure(done, ".1%"), 6),
            "left": (format_time_left(seconds_left), 9),
        }
        further = {name: value for name, value in step_metrics(record).items() if name not in cells}
        further |= {name: record[name] for name in sorted(metrics, key="reward".__ne__) + expert_metrics(record)}
        for name, value in further.items():
            wider = cells | {name: (_figure(value, ".4g"), max(len(name), 9))}
            cells = wider if sum(width + 1 for _, width in wider.values()) <= self._width else cells
        if self._rows % _ROWS_UNDER_A_HEADER == 0:
            yield " ".join(name.rjust(width) for name, (_, width) in cells.items())
        self._rows += 1
        yield " ".join(text.rjust(width) for text, width in cells.values())
        if metrics and "validation_loss" in record:
            yield "validation: " + ", ".join(
                f"{name} {_figure(record[f'validation_{name}'], '.4g')}" for name in metrics
            )
