"""The data of a recipe, without training."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

from packtrain.checkpoint.references import warn_of_damage
from packtrain.cluster.connection import Connection
from packtrain.cluster.tokenizing import ClusterTokenizing
from packtrain.data.cache.files import cache_root
from packtrain.data.documents.tokenizer import Codec, codec_of
from packtrain.data.order.samples import Rows, Samples
from packtrain.data.prepare import PreparedData
from packtrain.data.step_source import ReplaySource
from packtrain.data.steps.rows import StepRows
from packtrain.errors import InputError
from packtrain.metrics.log import Log
from packtrain.model.files import model_config
from packtrain.plugins.objectives import load_objective
from packtrain.preparation.images import with_vision_stated
from packtrain.preparation.prepared_run import PreparedRun, prepare_with_bar
from packtrain.recipe.recipe import Recipe
from packtrain.runs.commits.branching import parent_checkpoint, parent_folder
from packtrain.runs.commits.pinning import with_models_pinned
from packtrain.runs.folder import RunFolder
from packtrain.runs.steering.steer import steer
from packtrain.runs.stored_steps import StoredSteps, no_steps, with_the_run_to_replay
from packtrain.storage.location import Location

_TOKENS_AT_ONCE = 1 << 20
MOST_TOKENS_AS_JSON = 1 << 25


def prepare(recipe: Recipe, on_cluster: bool) -> PreparedData:
    if not recipe.sources_by_key():
        raise InputError("data.sources is missing; add it. A packtrain.Trainer's rows need no preparing")
    folder = RunFolder(Location.of(recipe.run.dir or ""))
    recipe = with_models_pinned(recipe, folder if _can_list(folder) else None)
    recipe = with_vision_stated(recipe)
    with Connection() as connection, Log() as log:
        tokenizing = ClusterTokenizing(connection) if on_cluster else None
        return prepare_with_bar(recipe, model_config(recipe.model), log, tokenizing, load_objective(recipe.objective))


def global_batch(recipe: Recipe, iteration: int) -> tuple[PreparedData, range]:
    """Return the prepared data, and the numbers of the samples in an iteration's global batch.

    They are as the run in `run.dir` has them or would have them, however it was steered.
    """
    folder = RunFolder(Location.of(recipe.run.dir or ""))
    recipe = with_models_pinned(recipe, folder if _can_list(folder) else None)
    with Log() as log:
        asked = PreparedRun.prepare(recipe, log, with_weights=False)
    data = asked.data
    checkpoint = next(folder.checkpoints.newest_first(warn_of_damage), None) if _can_list(folder) else None
    parent = parent_folder(recipe) if checkpoint is None and recipe.run.parent else None
    if checkpoint := checkpoint or parent_checkpoint(recipe):
        with contextlib.suppress(InputError):  # then this recipe is not that run's
            data = steer(asked, checkpoint, folder, accepted=False, parent=parent).prepared.data
    if data.anchor is None or iteration > data.anchor.iteration:
        if iteration > data.iterations and (late := data.report["unreached_phases"]) and iteration >= late[0]:
            raise InputError(
                f"the run ends at iteration {data.iterations}, before the phase from {late[0]}; lengthen it"
            )
        return data, data.plan.phase(iteration).samples(iteration)
    # The recipe does not describe that iteration. The records know at least where in the data it was.
    warnings.warn(f"up to iteration {data.anchor.iteration} the run had another recipe; this may differ", stacklevel=1)
    samples = asked.data.plan.phase(iteration).samples(iteration)
    if not recipe.phases and (
        record := next((r for r in folder.records(iteration) if r["iteration"] == iteration), None)
    ):
        samples = range(record["consumed_samples"] - record["global_batch_size"], record["consumed_samples"])
    return asked.data, samples


def stored_step(recipe: Recipe, iteration: int) -> tuple[StepRows, Codec]:
    """Return a stored step's rows, from `run.dir` or else from the run that the recipe replays."""
    folder = RunFolder(Location.of(recipe.run.dir or ""))
    replayed = with_the_run_to_replay(recipe, folder, ReplaySource()).data.replay
    runs = [StoredSteps(each) for each in (folder.location, *([Location.of(replayed)] if replayed else []))]
    if not (last := max(each.last for each in runs)):
        raise no_steps(recipe)
    if iteration > last:
        raise InputError(f"the run has stored {last} steps, so there is no iteration {iteration}; name an earlier one")
    codec = codec_of(with_models_pinned(recipe, folder if _can_list(folder) else None), cache_root(recipe.data.cache))
    return next(each for each in runs if iteration <= each.last).read(iteration), codec


def rows_of(data: PreparedData, samples: range) -> Iterator[Rows]:
    """Read these samples a few at a time, since a batch of the longest samples would not fit in memory."""
    reader = Samples(data.plan, data.root)
    step = max(_TOKENS_AT_ONCE // data.plan.phase_of_sample(samples[0]).seq_len, 1)
    return (reader.train(samples[start : start + step]) for start in range(0, len(samples), step))


def whole_batch(data: PreparedData, samples: range) -> Rows:
    if (tokens := len(samples) * data.plan.phase_of_sample(samples[0]).seq_len) > MOST_TOKENS_AS_JSON:
        raise InputError(
            f"the batch has {tokens:,} positions, and --json takes at most {MOST_TOKENS_AS_JSON:,}; leave --json out"
        )
    return Samples(data.plan, data.root).train(samples)


def _can_list(folder: RunFolder) -> bool:
    """Return whether the run's folder can be read. A machine without access to it can still look at the data."""
    with contextlib.suppress(OSError):
        return folder.read_summary() is not None
    return False
