"""The `packtrain` command, and its exit statuses."""

import atexit
import faulthandler
import gc
import os
import sys
import warnings
from importlib import metadata
from typing import Annotated

import typer

from packtrain.cli import cache, data, jobs, models, runs, tools
from packtrain.cli.options import application
from packtrain.errors import InputError, RunError, StorageAway
from packtrain.text.credentials import redact
from packtrain.text.printable import printable_lines
from packtrain.text.progress import bar_hidden

_EXIT_SECONDS = 10
# At Python's default of 700, it goes through all objects of torch and Transformers many times while they are imported.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000

app = application("Train LLaMA-family models on Ray. The recipe decides the result; the cluster only how fast.")
app.add_typer(runs.app)
app.add_typer(jobs.app)
app.add_typer(models.app)
app.add_typer(tools.app)
app.add_typer(data.app, name="data")
app.add_typer(cache.app, name="cache")


def _print_versions(asked: bool) -> None:
    if asked:
        for name in ("packtrain", "torch", "ray", "deepspeed"):
            print(name, next((each.version for each in metadata.distributions(name=name)), "is not installed"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_versions, is_eager=True, help="Print the versions in use.")
    ] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # which spares those objects the last collections, at the exit
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable_lines(redact(str(message)))}\n"
    warnings.showwarning = bar_hidden()(warnings.showwarning)
    try:
        app()
    except (InputError, RunError) as error:
        print(f"error: {printable_lines(redact(str(error)))}", file=sys.stderr, flush=True)
        if isinstance(error, StorageAway):
            # At exit Arrow waits, holding Python's lock, for requests to a store that may be frozen. This ends the
            # process with status 1 all the same.
            faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True, file=os.open(os.devnull, os.O_WRONLY))
        sys.exit(2 if isinstance(error, InputError) else 1)
