"""Arguments that several commands share."""

import json
from typing import Annotated, Any

import typer

from packtrain.text.printable import printable_lines
from packtrain.text.progress import bar_hidden

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a shipped recipe.")]
OverridesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Dotted recipe keys with YAML values.")
]
RunOrJob = Annotated[str, typer.Argument(metavar="RUN", help="The run's folder or URI, or the id of its Ray job.")]
Address = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Ray's dashboard. Default: RAY_API_SERVER_ADDRESS, RAY_ADDRESS, or this machine."),
]
AcceptChanges = Annotated[
    bool, typer.Option("--accept-changes", help="Continue although the recipe now gives another result.")
]
Restarts = Annotated[int, typer.Option(min=0, metavar="N", help="Start a driver that was killed again, up to N times.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def application(help_text: str) -> typer.Typer:
    return typer.Typer(
        help=help_text,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def emit(as_json: bool, value: Any, text: str) -> None:
    with bar_hidden():
        print(json.dumps(value) if as_json else printable_lines(text), flush=True)
