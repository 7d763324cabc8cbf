"""The commands for a Ray cluster that is already running."""

import sys
from typing import Annotated

import typer

from packtrain.cli.options import AcceptChanges, AsJson, Overrides, RecipeName, application, emit
from packtrain.errors import InputError, RunError

app = application("")


@app.command()
def submit(
    recipe: RecipeName,
    overrides: Overrides = None,
    address: Annotated[
        str | None, typer.Option(metavar="URL", help="Ray's dashboard. Default: RAY_ADDRESS's, else this machine's.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Print the log until the job ends.")] = False,
    accept_changes: AcceptChanges = False,
    as_json: AsJson = False,
) -> None:
    """Train as a Ray job, which brings the code and small local files. Submit it again, and it continues."""
    import packtrain

    run = packtrain.submit(packtrain.Recipe.load(recipe, overrides), address, accept_changes=accept_changes)
    facts = {"job_id": run.job_id, "dir": run.dir, "dashboard": run.dashboard}
    text = f"submitted {run.job_id}\nrun: {run.dir}\ndashboard: {run.dashboard}"
    if not follow:
        emit(as_json, facts, text)
        return
    print(text, file=sys.stderr)
    try:
        for line in run.log(follow=True):
            print(line, file=sys.stderr if as_json else sys.stdout, flush=True)
        status = run.wait()
    except KeyboardInterrupt:
        print(f"the job goes on; `ray job stop {run.job_id}` stops it", file=sys.stderr)
        return
    if as_json:
        emit(True, facts | status, "")
    if status["state"] == "failed":
        raise (InputError if status["exit_status"] == 2 else RunError)(f"{run.job_id} failed: {status['error']}")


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
