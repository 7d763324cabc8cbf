"""One HTML page with Plotly inside it. Its content policy lets it reach nothing but a live report's server."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping
from html import escape
from importlib import resources
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from packtrain.runs.folder import RunFolder
from packtrain.tools.report.run_data import Curve, RunData, load

_COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#0891b2", "#ca8a04", "#db2777", "#475569")
_MARKS = {"fault": ("x", "#dc2626"), "resize": ("diamond", "#0f172a")}
_STEERING_MARKS = {
    "branch": ("triangle-right", "#059669"),
    "phase": ("square", "#9333ea"),
    "spike": ("triangle-up", "#dc2626"),
    "rollback": ("triangle-left", "#ca8a04"),
}
_PART_TITLES = {
    "sources": {"loss": "Loss by source", "validation_loss": "Validation loss by source", "tokens": "Tokens by source"},
    "tasks": {"accuracy": "Accuracy by task", "answer_loss": "Loss on the right answers, by task"},
}
_TITLES = {
    "loss": "Loss",
    "validation_loss": "Validation loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "tokens_per_s": "Tokens/s, with faults and resizes",
    "tokens_per_s_per_device": "Tokens/s for each device",
    "world_size": "Devices",
}
_FURTHER_TITLES = {
    "reward": "Mean reward",
    "answer_tokens": "Mean length of an answer, in tokens",
    "cut_off_share": "Share of the answers that were cut off",
    "no_signal_share": "Share of the groups whose rewards are all equal",
    "staleness": "Steps by which the samplers' weights were behind",
    "balance_loss": "Balancing loss",
    "max_expert_load": "The busiest expert's load, against the mean",
    "all_to_all_ms": "Waiting for the all-to-all, ms",
}
Chart = dict[str, Any]


def page(folders: Mapping[str, RunFolder]) -> str:
    runs = {name: load(folder) for name, folder in folders.items()}
    return _render(runs, title=", ".join(runs), plotly=get_plotlyjs())


def live_page(folder: RunFolder, headline: str, has_iterations: bool) -> str:
    """Return a page that loads Plotly from its server, and keeps asking that server for a newer version of itself."""
    name = folder.location.name
    return _render({name: load(folder)} if has_iterations else {}, title=name, live=headline, run=folder.location.path)


def _charts(runs: Mapping[str, RunData]) -> list[Chart]:
    return [
        *_curves(runs),
        *_part_curves(runs, "tasks"),
        *_part_curves(runs, "sources"),
        *_expert_loads(runs),
        *_shares(runs),
        *_ranks(runs),
    ]


def _render(runs: Mapping[str, RunData], **variables: str) -> str:
    charts = _charts(runs) if runs else []
    tables = {
        title: {
            key: [each.get(key, "") for each in described] for key in dict.fromkeys(k for d in described for k in d)
        }
        for title, described in (
            ("Summary", [run.summary for run in runs.values()]),
            ("Environment", [run.environment for run in runs.values()]),
            ("Recipe", [run.settings for run in runs.values()]),
        )
    }
    template = jinja2.Template(resources.files(__package__).joinpath("page.html").read_text(), autoescape=True)
    data = json.dumps(charts).replace("<", "\\u003c")  # nothing in it can end the script element
    return template.render(runs=runs, charts=charts, tables=tables, data=data, **variables)


def _label(text: str) -> str:
    """Escape text for Plotly, which reads tags in its labels, and `%{...}` in its hover templates."""
    return escape(text, quote=False).replace("%{", "&#37;{")


def _coloured(runs: Mapping[str, RunData]) -> Iterator[tuple[str, RunData, str]]:
    return ((_label(name), run, _COLOURS[n % len(_COLOURS)]) for n, (name, run) in enumerate(runs.items()))


def _curves(runs: Mapping[str, RunData]) -> Iterator[Chart]:
    extra_titles = {
        key: _FURTHER_TITLES.get(key) or key.removeprefix("metrics/").replace("_", " ").capitalize()
        for run in runs.values()
        for key in run.curves
        if key not in _TITLES
    }
    first = {key: title for key, title in extra_titles.items() if key in ("reward", "metrics/reward")}
    for key, title in (first | _TITLES | extra_titles).items():
        traces = [
            _line(name, curve, colour, "hv" if key == "world_size" else "linear")
            for name, run, colour in _coloured(runs)
            if (curve := run.curves.get(key)) and curve.values
        ]
        layout: Chart = {"xaxis": {"title": {"text": "tokens"}}, "yaxis": {}}
        if key == "grad_norm":
            layout["yaxis"] = {"type": "log", "minorloglabels": "complete"}
        if key in ("lr", "tokens_per_s", "tokens_per_s_per_device", "world_size"):
            layout["yaxis"] = {"rangemode": "tozero", **({"exponentformat": "e"} if key == "lr" else {})}
        if key == "tokens_per_s":
            traces += _marks(runs, layout, _MARKS)
        if key == "loss":
            traces += _marks(runs, layout, _STEERING_MARKS, min((min(each["y"]) for each in traces), default=0))
        yield {"id": key, "title": title, "traces": traces, "layout": layout}


def _part_curves(runs: Mapping[str, RunData], kind: str) -> Iterator[Chart]:
    named = {
        _label(part if len(runs) == 1 else f"{name}: {part}"): curves
        for name, run in runs.items()
        for part, curves in run.parts[kind].items()
    }
    for key, title in _PART_TITLES[kind].items() if named else ():
        coloured = zip(named.items(), itertools.cycle(_COLOURS))
        traces = [_line(name, curves[key], colour) for (name, curves), colour in coloured if curves[key].values]
        yield {
            "id": f"{kind.removesuffix('s')}_{key}",
            "title": title,
            "traces": traces,
            "layout": {"xaxis": {"title": {"text": "tokens"}}},
        }


def _expert_loads(runs: Mapping[str, RunData]) -> Iterator[Chart]:
    for number, (name, run) in enumerate(runs.items()):
        if load := run.experts:
            trace = {
                "type": "heatmap",
                "y": list(map(_label, load.by_layer)),
                "z": list(load.by_layer.values()),
                "zmin": 0,
                "zmax": 2,
                "colorscale": [[0, "#2563eb"], [0.5, "#f8fafc"], [1, "#dc2626"]],
                "hovertemplate": "layer %{y}, expert %{x}: %{z:.2f}x the mean<extra></extra>",
            }
            axes = {"xaxis": {"title": {"text": "expert"}}, "yaxis": {"title": {"text": "layer"}, "type": "category"}}
            title = f"Load by layer and expert, in iteration {load.iteration:,}" + f" of {name}" * (len(runs) > 1)
            yield {"id": f"expert_load_{number}", "title": title, "traces": [trace], "layout": axes}


def _line(name: str, curve: Curve, colour: str, shape: str = "linear") -> Chart:
    return {
        "name": name,
        "x": curve.tokens,
        "y": curve.values,
        "customdata": curve.iterations,
        "mode": "lines+markers" if len(curve.values) < 30 else "lines",
        "line": {"color": colour, "width": 1.5, "shape": shape},
        "hovertemplate": "%{y:.5~g} in iteration %{customdata:,}",
    }


def _marks(
    runs: Mapping[str, RunData], layout: Chart, kinds: Mapping[str, tuple[str, str]], height: float = 0
) -> Iterator[Chart]:
    for kind, (symbol, colour) in kinds.items():
        if marks := [(name, mark) for name, run in runs.items() for mark in run.marks if mark.kind == kind]:
            line = {
                "type": "line",
                "yref": "paper",
                "y0": 0,
                "y1": 1,
                "line": {"color": colour, "width": 1, "dash": "dot"},
            }
            layout.setdefault("shapes", []).extend(
                line | {"x0": mark.tokens, "x1": mark.tokens, "name": str(mark.iteration)} for _, mark in marks
            )
            yield {
                "name": kind,
                "x": [mark.tokens for _, mark in marks],
                "customdata": [mark.iteration for _, mark in marks],
                "y": [height] * len(marks),
                "mode": "markers",
                "marker": {"symbol": symbol, "color": colour, "size": 9},
                "hoverinfo": "text",
                "text": [_label(f"{name}, iteration {mark.iteration}: {mark.text[:120]}") for name, mark in marks],
            }


def _shares(runs: Mapping[str, RunData]) -> Iterator[Chart]:
    for key, title in (("phases", "Where an iteration's time went"), ("wall", "Goodput: where the wall time went")):
        parts = [getattr(run, key) for run in runs.values()]
        traces = [
            {
                "type": "bar",
                "orientation": "h",
                "name": part,
                "y": list(map(_label, runs)),
                "marker": {"color": colour},
                "x": [each[part] / (sum(each.values()) or 1) for each in parts],
                "customdata": [each[part] for each in parts],
                "hovertemplate": "%{x:.1%}, %{customdata:,.1f} s",
            }
            for part, colour in zip(parts[0], _COLOURS, strict=False)
        ]
        axes = {"xaxis": {"tickformat": ".0%"}, "yaxis": {"type": "category", "autorange": "reversed"}}
        yield {"id": key, "title": title, "traces": traces, "layout": {"barmode": "stack", **axes}}


def _ranks(runs: Mapping[str, RunData]) -> Iterator[Chart]:
    for key, title, unit in (
        ("compute_ms", "Ranks: computing, ms", 1),
        ("peak_memory_bytes", "Ranks: peak GiB", 2**30),
    ):
        traces = [
            {
                "type": "bar",
                "name": name,
                "x": list(run.ranks),
                "marker": {"color": colour},
                "y": [rank[key] / unit for rank in run.ranks.values()],
                "hovertext": [_label(f"node {rank['node']}") for rank in run.ranks.values()],
            }
            for name, run, colour in _coloured(runs)
        ]
        layout = {"xaxis": {"title": {"text": "rank"}, "type": "category"}}
        yield {"id": key, "title": title, "traces": traces, "layout": layout}
