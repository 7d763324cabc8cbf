"""The commands for a Ray cluster that is already running."""

import sys
from typing import Annotated

import typer

from packtrain.cli.options import (
    AcceptChanges,
    Address,
    AsJson,
    OverridesArgument,
    RecipeName,
    Restarts,
    application,
    emit,
)
from packtrain.errors import InputError, RunError
from packtrain.jobs import JOB_RESTARTS
from packtrain.text.printable import printable, printable_lines

app = application("")


@app.command()
def submit(
    recipe: RecipeName,
    overrides: OverridesArgument = None,
    address: Address = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Print the log until the job ends.")] = False,
    accept_changes: AcceptChanges = False,
    restarts: Restarts = JOB_RESTARTS,
    as_json: AsJson = False,
) -> None:
    """Train as a Ray job, which brings the code and small local files. Submit it again, and it continues."""
    import packtrain

    loaded = packtrain.Recipe.load(recipe, overrides)
    run = packtrain.submit(loaded, address, accept_changes=accept_changes, restarts=restarts)
    facts = {"job_id": run.job_id, "dir": run.dir, "dashboard": run.dashboard}
    text = f"submitted {run.job_id}\nrun: {run.dir}\ndashboard: {run.dashboard}"
    if not follow:
        emit(as_json, facts, text)
        return
    print(printable_lines(text), file=sys.stderr)
    try:
        for line in run.log(follow=True):
            print(printable(line), file=sys.stderr if as_json else sys.stdout, flush=True)
        status = run.wait()
    except KeyboardInterrupt:
        print(f"the job goes on; `packtrain stop {run.job_id}` stops it", file=sys.stderr)
        return
    if as_json:
        emit(True, facts | status, "")
    if status["state"] == "failed":
        raise (InputError if status["exit_status"] == 2 else RunError)(f"{run.job_id} failed: {status['error']}")


@app.command()
def resume(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A run, or a folder or URI that holds runs.")],
    address: Address = None,
    restarts: Restarts = JOB_RESTARTS,
    as_json: AsJson = False,
) -> None:
    """Submit each interrupted run again, for example on a new head. Runs that ended on purpose are left alone."""
    from packtrain.tools import resume as tool

    runs = tool.resume(folder, address, restarts)
    lines = [f"submitted {run['job_id']} for {run['dir']}" for run in runs if "job_id" in run]
    emit(as_json, runs, "\n".join(lines) or "no run was resumed")
    if problems := [f"{run['dir']} was not resumed: {run['error']}" for run in runs if "error" in run]:
        raise RunError("\n".join(problems))


@app.command()
def monitoring(
    folder: Annotated[
        str | None, typer.Argument(metavar="[FOLDER]", help="Default: /tmp/ray/session_latest/metrics.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """On a Ray head: add Packtrain's Grafana dashboard and alert rules to Ray's own monitoring set-up."""
    from packtrain.tools.monitoring import install

    written = install(folder)
    text = "added {dashboard} and {rules}\nstart or reload Prometheus with --config.file={prometheus}"
    emit(as_json, written, text.format(**written))


@app.command("watch-spot")
def watch_spot(
    metadata_address: Annotated[str, typer.Option(metavar="URL", help="EC2's instance metadata service.")],
    node_id: Annotated[str | None, typer.Option(help="The Ray node to drain. Default: this machine's.")] = None,
    interval: Annotated[float, typer.Option(min=0.05, help="Seconds between two looks.")] = 5.0,
    as_json: AsJson = False,
) -> None:
    """On a spot node of RAY_ADDRESS's cluster: wait for EC2's notice of an interruption, then drain the node."""
    from packtrain.tools import spot

    drained = spot.watch(metadata_address, node_id, interval)
    emit(as_json, drained, f"node {drained['node']} is draining")
