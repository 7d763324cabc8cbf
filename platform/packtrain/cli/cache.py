"""packtrain cache ..."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from packtrain.cli.options import AsJson, application, emit
from packtrain.text.printable import printable

if TYPE_CHECKING:
    from packtrain.data.cache.pruning import CacheEntry

app = application("List and prune this machine's cache of tokens and weights.")
Folder = Annotated[str | None, typer.Argument(help="The recipes' data.cache; by default, the usual cache.")]


def _line(item: CacheEntry) -> str:
    use = "in use" if item.in_use else f"used {(time.time() - item.used_at) / 86400:.0f} days ago"
    return f"{item.kind:8} {item.size / 1e6:12,.1f} MB  {use:20} {printable(item.name)}"


def _as_json(items: list[CacheEntry]) -> list[dict[str, Any]]:
    return [vars(item) | {"path": str(item.path)} for item in items]


@app.command("list")
def list_(folder: Folder = None, as_json: AsJson = False) -> None:
    """Print each corpus, each copy of weights and each exported checkpoint, with its size and its last use."""
    from packtrain.data.cache.pruning import list_cache

    items = list_cache(folder)
    emit(as_json, _as_json(items), "\n".join(map(_line, items)) or "the cache is empty")


@app.command()
def prune(
    folder: Folder = None,
    days: Annotated[float, typer.Option(min=0, help="Spare what was used in this many days; 0 spares none.")] = 7,
    as_json: AsJson = False,
) -> None:
    """Remove what has not been used recently. Whatever a live run uses is always kept."""
    from packtrain.data.cache.pruning import prune_cache

    removed, freed = prune_cache(folder, days)
    lines = [*(f"removed {_line(item)}" for item in removed), f"freed {freed / 1e6:,.1f} MB"]
    emit(as_json, {"removed": _as_json(removed), "freed_bytes": freed}, "\n".join(lines))
