"""packtrain data ..."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from packtrain.cli.options import AsJson, OverridesArgument, RecipeName, application, emit

if TYPE_CHECKING:
    from packtrain import Recipe

app = application("Prepare a recipe's data and look at it.")


@app.command()
def prepare(recipe: RecipeName, overrides: OverridesArgument = None, as_json: AsJson = False) -> None:
    """Build the token cache ahead, and print what it holds."""
    from packtrain import Recipe
    from packtrain.data.report import describe_data
    from packtrain.tools import data

    report = data.prepare(Recipe.load(recipe, overrides), on_cluster=True).report
    emit(as_json, report, "\n".join([*describe_data(report), f"cache: {report['cache']}"]))


@app.command()
def show(
    recipe: RecipeName,
    overrides: OverridesArgument = None,
    iteration: Annotated[int, typer.Option(min=1, help="Counting from 1.")] = 1,
    as_json: AsJson = False,
    documents: Annotated[
        bool, typer.Option("--documents", help="Add each document's file and row to the JSON.")
    ] = False,
) -> None:
    """Print an iteration's global batch. Trained tokens stand between ⟦ and ⟧."""
    from packtrain import Recipe
    from packtrain.data.report import describe_batch, origins
    from packtrain.data.step_source import step_source_of
    from packtrain.tools import data

    loaded = Recipe.load(recipe, overrides)
    if not step_source_of(loaded).is_known_ahead:
        return _show_step(loaded, iteration, as_json)
    prepared, samples = data.global_batch(loaded, iteration)
    if prepared.planner.recipes[1].data.skips(iteration):
        print(f"data.skip passes over iteration {iteration}; these samples are not trained", file=sys.stderr)
    if not as_json:
        for line in describe_batch(prepared, data.rows_of(prepared, samples)):
            print(line)
        return
    rows = data.whole_batch(prepared, samples)
    batch = {name: getattr(rows, name).tolist() for name in ("input_ids", "labels", "position_ids")}
    batch |= {name: rows.numbers[..., column].tolist() for column, name in enumerate(prepared.plan.fields)}
    emit(True, batch | ({"documents": origins(prepared, rows)} if documents else {}), "")


def _show_step(recipe: "Recipe", iteration: int, as_json: bool) -> None:
    """Print a stored step's rows, as text or as JSON.

    The JSON has a list for each document, with the labels and the numbers at the position before their token.
    """
    import numpy as np

    from packtrain.data.report import describe_step
    from packtrain.tools.data import stored_step

    rows, codec = stored_step(recipe, iteration)
    if recipe.data.skips(iteration):
        print(f"data.skip passes over iteration {iteration}; these rows are not trained", file=sys.stderr)
    if not as_json:
        return print(*describe_step(rows, codec), sep="\n")
    arrays = {"input_ids": rows.ids, "labels": rows.labels, "position_ids": rows.positions}
    arrays |= {name: np.roll(values * rows.is_trained, -1) for name, values in rows.numbers.items()}
    batch = {name: [each.tolist() for each in rows.by_document(values)] for name, values in arrays.items()}
    emit(True, batch | {"rows": rows.rows.tolist()}, "")
