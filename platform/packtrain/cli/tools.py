"""The commands that explain and predict speed."""

import sys
from typing import Annotated

import typer

from packtrain.cli.options import AsJson, OverridesArgument, RecipeName, application, emit
from packtrain.text.printable import printable
from packtrain.text.progress import Task

app = application("")
GpuOption = Annotated[str | None, typer.Option(metavar="NAME", help="Such as A100-80GB, A800 or H100.")]


@app.command()
def compare(
    targets: Annotated[list[str], typer.Argument(metavar="A B [...]", help="Run folders or Megatron-style logs.")],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The logs' model: a preset, folder or hub id.")
    ] = None,
    gpu: GpuOption = None,
    devices: Annotated[
        list[int] | None, typer.Option(min=1, help="A log's devices. Give it once, or for each log.")
    ] = None,
    seq_len: Annotated[
        list[int] | None,
        typer.Option(min=1, help="The tokens in a log's sample, without padding. Give it once, or for each log."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Put runs or logs on equal terms, and say what explains the gap."""
    from packtrain.cli.tools_text import comparison
    from packtrain.tools.compare import command

    with Task("reading the runs"):
        result = command.compare(targets, model, gpu, devices or (), seq_len or ())
    emit(as_json, result, comparison(result))


@app.command()
def convert(
    file: Annotated[
        str, typer.Argument(help="A Megatron script, a DeepSpeed config, or Axolotl's or LLaMA-Factory's YAML.")
    ],
    devices: Annotated[int | None, typer.Option(min=1, help="The GPUs that it ran on, if it does not say.")] = None,
) -> None:
    """Print a recipe for another tool's launch file, and on stderr what became of each setting. Nothing is run."""
    from packtrain import InputError
    from packtrain.tools.convert import command

    recipe, notes = command.convert(file, devices)
    typer.echo(recipe.encode(), nl=False)  # a recipe is UTF-8, whatever the locale
    for verdict in ("translated", "no effect", "unsupported", "to do", "unconverted"):
        for note in (each for each in notes if each.verdict == verdict):
            print(
                printable(f"{verdict}: {note.setting} ({note.place}){': ' * bool(note.text)}{note.text}"),
                file=sys.stderr,
            )
    if names := list(dict.fromkeys(note.setting for note in notes if note.verdict == "unconverted")):
        raise InputError(
            f"without {', '.join(names)}, the recipe would train something else than {file}. It does not load until "
            "you have made up for that, or accept it, and removed its key `unconverted`"
        )


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN [...]", help="Run folders.")],
    out: Annotated[str, typer.Option("--out", "-o", metavar="FILE", help="The page to write.")] = "report.html",
    as_json: AsJson = False,
) -> None:
    """Write one HTML page of charts that works offline. Several runs are overlaid by tokens."""
    from packtrain.tools.report import command

    with Task("reading the records"):
        path = command.report(runs, out)
    emit(as_json, {"path": path}, f"wrote {path}")


@app.command()
def plan(
    recipe: RecipeName,
    overrides: OverridesArgument = None,
    gpu: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[,NAME]", help="Such as A100-80GB or H100; several for a mixed cluster."),
    ] = None,
    nodes: Annotated[int | None, typer.Option(min=1, help="Default: 1 with --gpu, else the cluster's.")] = None,
    gpus_per_node: Annotated[int | None, typer.Option(min=1, max=1024, help="Default: 8, or the cluster's.")] = None,
    network_gbps: Annotated[
        float | None, typer.Option(min=0.001, help="A node's network. Default: 100 for each GPU, or 10 without any.")
    ] = None,
    host_memory_gib: Annotated[
        float | None, typer.Option(min=1, help="A node's host memory. Default: the cluster's, or unchecked.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many layouts to print.")] = 8,
    trace: Annotated[
        bool, typer.Option("--trace", help="Also run the recipe's own layout on fake tensors. It needs no GPU.")
    ] = False,
    longest: Annotated[
        bool, typer.Option("--longest", help="Find the longest data.seq_len that fits, and plan for that.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Rank the layouts that fit by predicted speed: on the GPUs named, or else on the live cluster."""
    from packtrain import Recipe
    from packtrain.cli.tools_text import layouts
    from packtrain.tools.plan import command

    with Task("reading the model's config") as task:
        result = command.plan(
            Recipe.load(recipe, overrides),
            ",".join(gpu or ()),
            nodes,
            gpus_per_node,
            network_gbps,
            trace,
            host_memory_gib,
            longest,
            report_progress=task.rename,
        )
    emit(as_json, result, layouts(result, top))


@app.command()
def doctor(
    storage: Annotated[str | None, typer.Option(metavar="DIR", help="A folder or URI for runs, to check too.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check and measure every node of RAY_ADDRESS's cluster, or else this machine, and name what slows it."""
    from packtrain.cli.tools_text import checkup
    from packtrain.tools.doctor import command

    with Task("checking the nodes"):
        result = command.doctor(storage)
    emit(as_json, result, checkup(result))
