"""The data of a recipe, without training."""

from __future__ import annotations

from packtrain.cluster.connection import ClusterTokenizing, Connection
from packtrain.data.prepare import PreparedData
from packtrain.data.samples import Rows, Samples
from packtrain.metrics.log import Log
from packtrain.preparation import prepare_with_bar
from packtrain.recipe.model_files import model_config
from packtrain.recipe.recipe import Recipe
from packtrain.runs.folder import RunFolder
from packtrain.runs.journal import read_lines
from packtrain.storage import Location


def prepare(recipe: Recipe, on_cluster: bool) -> PreparedData:
    with Connection() as connection, Log() as log:
        tokenizing = ClusterTokenizing(connection) if on_cluster else None
        return prepare_with_bar(recipe, model_config(recipe.model), log, tokenizing)


def global_batch(recipe: Recipe, data: PreparedData, iteration: int) -> Rows:
    size = recipe.batch.global_size
    first = (iteration - 1) * size
    folder = RunFolder(Location.of(recipe.run.dir or ""))
    # A run that was continued with another batch size is at another place in the data; its metrics know where.
    events = read_lines(folder.events) if folder.location.is_local else ()
    if any("batch.global_size" in str(event.get("changes")) for _, event in events):
        for _, record in read_lines(folder.metrics):
            if record["iteration"] == iteration:
                first, size = record["consumed_samples"] - record["global_batch_size"], record["global_batch_size"]
                break
            first = record["consumed_samples"] + (iteration - 1 - record["iteration"]) * size
    return Samples(data.plan, data.root).train(range(first, first + size))
