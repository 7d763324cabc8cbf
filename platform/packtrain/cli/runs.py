"""The commands that start and steer a run."""

import json
import os
import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from packtrain.cli.options import (
    AcceptChanges,
    Address,
    AsJson,
    OverridesArgument,
    RecipeName,
    Restarts,
    RunOrJob,
    application,
    emit,
)
from packtrain.text.printable import printable

if TYPE_CHECKING:
    from packtrain import Run

app = application("")


def _opened(run: str, address: str | None) -> "Run":
    """Open a run: through Ray if an address is given, or if the name is no folder but has the form of a job's id."""
    import packtrain

    is_a_job = re.fullmatch(r"packtrain-[^/]*-[0-9a-f]{8}|raysubmit_\w+", run) and not os.path.exists(run)
    return packtrain.attach(run, address) if address or is_a_job else packtrain.Run(run)


@app.command()
def train(
    recipe: RecipeName,
    overrides: OverridesArgument = None,
    accept_changes: AcceptChanges = False,
    as_json: AsJson = False,
    log_style: Annotated[str, typer.Option(help="compact, full, or auto: compact on a terminal.")] = "auto",
    log_every: Annotated[int, typer.Option(help="Iterations between the log's lines.")] = 1,
    restarts: Restarts = 0,
) -> None:
    """Train on the cluster that RAY_ADDRESS or the job gives, else on an embedded one. Run again, it continues."""
    import packtrain
    from packtrain.driver.restarts import reporting_to_the_supervisor, supervise

    log = sys.stderr if as_json else None
    if restarts:
        options = [f"--log-style={log_style}", f"--log-every={log_every}"]
        options += [flag for flag, is_set in (("--accept-changes", accept_changes), ("--json", as_json)) if is_set]
        run_dir = packtrain.Recipe.load(recipe, overrides).run.dir or ""
        sys.exit(supervise(["train", *options, "--", recipe, *(overrides or ())], run_dir, restarts, log))
    with reporting_to_the_supervisor():
        loaded = packtrain.Recipe.load(recipe, overrides)
        run = packtrain.train(loaded, accept_changes=accept_changes, log=log, log_style=log_style, log_every=log_every)
    if as_json:
        emit(True, {"dir": run.dir, **run.status()}, "")


@app.command()
def status(
    run: RunOrJob,
    address: Address = None,
    once: Annotated[bool, typer.Option("--once", help="Print one view, on a terminal too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a run's progress, loss, ranks and recent events; on a terminal, live until it ends or Ctrl-C."""
    from packtrain.cli.status_view import watch

    if as_json:
        emit(True, _opened(run, address).status(), "")
    else:
        watch(_opened(run, address), once)


@app.command()
def log(
    run: RunOrJob,
    address: Address = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends.")] = False,
) -> None:
    """Print a job's whole log, or the iteration lines of a run's folder."""
    for line in _opened(run, address).log(follow):
        print(printable(line), flush=follow)


@app.command("list")
def list_(
    folder: Annotated[str, typer.Argument(metavar="[FOLDER]", help="A folder or URI that holds runs.")] = "runs",
    as_json: AsJson = False,
) -> None:
    """Show each run's state, progress, losses, speed, time left, parent and age."""
    from packtrain.cli.tools_text import run_list
    from packtrain.tools.listing import list_runs

    runs = list_runs(folder)
    emit(as_json, runs, "" if as_json else run_list(runs))


@app.command()
def stop(
    run: RunOrJob,
    address: Address = None,
    wait: Annotated[bool, typer.Option(help="Return only once the run has ended.")] = True,
    as_json: AsJson = False,
) -> None:
    """Finish the current iteration, write a checkpoint and end."""
    from packtrain.cli.status_view import headline

    opened = _opened(run, address)
    opened.stop()
    status = opened.wait() if wait else opened.status()
    emit(as_json, status, headline(status))


@app.command()
def resize(run: RunOrJob, replicas: int, address: Address = None, as_json: AsJson = False) -> None:
    """Go on with this many replicas, or devices if the recipe has parallel.devices, from the next iteration."""
    _opened(run, address).resize(replicas)
    emit(as_json, {"replicas": replicas}, f"asked {run} to go on at size {replicas}")


@app.command()
def rollback(
    run: RunOrJob,
    checkpoint: Annotated[
        str, typer.Argument(metavar="N", help="A checkpoint's iteration, or best; for a Trainer, any stored step.")
    ],
    skip: Annotated[
        list[str] | None, typer.Option(metavar="FIRST[-LAST]", help="Pass over these iterations' samples from now on.")
    ] = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Go back to a checkpoint and set aside what came after. A live run goes on from there."""
    from packtrain import InputError

    if bad := [each for each in skip or () if not re.fullmatch(r"[0-9]{1,18}(-[0-9]{1,18})?", each)]:
        raise InputError(f"--skip {printable(bad[0])} must be an iteration or a range, such as 812-815")
    opened = _opened(run, address)
    event = opened._roll_back(checkpoint, [list(map(int, each.split("-"))) for each in skip or ()])
    emit(as_json, event, f"rolled back to iteration {event['iteration']}; the later records are in {event['path']}")


@app.command()
def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run's folder; RUN@N or RUN@best picks a checkpoint.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    precision: Annotated[
        str | None,
        typer.Option(help="fp32, bf16 or fp16. Default: the run's, or fp32 if that keeps more of a merged LoRA."),
    ] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write LoRA as a PEFT adapter, and not merged.")] = False,
    original_base: Annotated[
        bool, typer.Option("--original-base", help="Merge a quantised run into its unquantised weights.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a Hugging Face folder from a checkpoint, by default the newest."""
    from packtrain import Run
    from packtrain_models.files.hf_folder import ORIGIN

    path = Run(run).export(out, precision, adapter=adapter, original_base=original_base)
    origin = json.loads((path / ORIGIN).read_text())
    result = {"dir": str(path), "iteration": origin["iteration"], "precision": origin["precision"]}
    emit(as_json, result, f"exported iteration {origin['iteration']} to {path}, in {origin['precision']}")
