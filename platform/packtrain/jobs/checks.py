"""The mistakes that can be found on the submitting machine, before a job waits for the cluster to find them."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packtrain.checkpoint.references import Reference, is_run, warn_of_damage
from packtrain.checkpoint.store import StoredCheckpoint
from packtrain.data.cache.files import cache_root
from packtrain.data.documents.listing import list_files
from packtrain.data.documents.sources import is_saved_dataset, list_inputs
from packtrain.data.documents.tokenizer import Codec, codec_of
from packtrain.data.first_records import check_first_records
from packtrain.data.prompt_sets import read_prompt_set
from packtrain.data.step_source import step_source_of
from packtrain.data.tasks.prompts import prompt_in, records_in
from packtrain.data.tasks.reading import items_of, naming
from packtrain.errors import InputError
from packtrain.jobs.service import Job
from packtrain.layout.ranks import check_layouts
from packtrain.model.files import OutOfReach, weights_folder
from packtrain.model.trained import check_later_models, trained_config
from packtrain.plugins.graders import load_grader
from packtrain.plugins.objectives import ObjectiveCode, load_objective
from packtrain.preparation.images import with_vision_stated
from packtrain.preparation.scorer import PreparedScorer
from packtrain.recipe.data import Source
from packtrain.recipe.inputs import named_inputs
from packtrain.recipe.paths import named_functions
from packtrain.recipe.recipe import Recipe
from packtrain.runs.commits.pinning import with_models_pinned
from packtrain.runs.folder import RunFolder
from packtrain.runs.lock import confirmed_driver
from packtrain.runs.steering.steer import refuse_evident_changes
from packtrain.runs.upgrades.defaults import with_the_defaults_it_began_with
from packtrain.storage.location import Location
from packtrain_models.config import ModelConfig


@dataclass
class SubmissionFindings:
    folder: Location
    sees_its_checkpoint: bool = False
    _unchecked: list[str] = field(default_factory=list)

    def add(self, text: str) -> None:
        self._unchecked.append(text)

    def unchecked(self, has_run_before: bool) -> Iterator[str]:
        """Yield what could not be checked on this machine.

        A folder that is not here is taken for a new run's, unless something suggests that it is the cluster's.
        """
        yield from self._unchecked
        if not self.sees_its_checkpoint and (has_run_before or not _is_in_reach(self.folder)):
            yield f"whether the recipe differs from that of a run in {self.folder}, since no checkpoint is in sight"


def _is_in_reach(folder: Location) -> bool:
    if folder.is_local:
        return os.path.isdir(folder.parent.path) or Path(folder.path).is_relative_to(os.getcwd())
    with contextlib.suppress(OSError):
        folder.names(patient=False)
        return True
    return False


def with_the_runs_defaults(recipe: Recipe) -> Recipe:
    """Give the recipe its run's defaults, if the folder is in sight, so that sources are read as the job reads them."""
    folder = RunFolder(Location.of(recipe.run.dir or ""))
    with contextlib.suppress(OSError):
        return with_the_defaults_it_began_with(recipe, folder) if _is_in_reach(folder.location) else recipe
    return recipe


def check_locally(recipe: Recipe, accept_changes: bool) -> SubmissionFindings:
    """Check the recipe as far as this machine can, and raise for a mistake.

    What is not on this machine may well be on the cluster, so that is only noted.
    """
    for key, source in recipe.sources_by_key().items():
        if source.is_ray_dataset:
            raise InputError(
                f"{key} is a Ray dataset, which cannot go with a job; call `train` in a job of your own, or write it "
                "to Parquet files that the cluster can read"
            )
    folder = RunFolder(Location.of(recipe.run.dir or ""))
    findings = SubmissionFindings(folder.location)
    in_reach = _is_in_reach(folder.location)
    objective = _objective(recipe, findings)
    config = None
    codec = None
    try:
        for named in named_inputs(recipe):
            _require_here(named.key, named.name)
        _require_the_code_here("model.code", recipe.model.code, recipe.model.code_path)
        _require_the_code_here("optim.kind", recipe.optim.kind.rpartition(":")[0], recipe.optim.path)
        recipe = with_models_pinned(recipe, folder if in_reach else None)
        config, codec = _model(recipe, objective or ObjectiveCode())
    except OutOfReach as error:
        findings.add(f"the model, the layout and the data's tokens ({error})")
    for key, source in recipe.sources_by_key().items():
        if objective is None or not _is_here(source):
            findings.add(f"the records of {key} ({source.origin})")
        elif recipe.rollouts:
            if codec and config:
                read_prompt_set(key, source, recipe, codec, config.vocab_size, cache_root(None))
        else:
            tokenizer = (codec, config.vocab_size) if codec and config else None
            check_first_records(key, source, tokenizer, recipe, objective)
    for number, task in enumerate(recipe.evaluation.tasks):
        if _is_here(task.source) and task.score:
            files = list_inputs(f"evaluation.tasks.{number}", task.source, cache_root(None), recipe.defaults_version)
            for place, record in records_in(files, task.columns):
                with naming(f"evaluation.tasks.{number}: {place}"):
                    prompt_in(record, task.columns)
        elif _is_here(task.source):
            for _ in items_of(f"evaluation.tasks.{number}", task, cache_root(None), recipe.defaults_version):
                pass
        else:
            findings.add(f"the records of evaluation.tasks.{number} ({task.source.origin})")
    for key, (name, code_path) in named_functions(recipe).items():
        if code_path:
            load_grader(key.replace("code_path", "reward" if key.startswith("rollouts") else "score"), name, code_path)
        else:
            findings.add(f"{name}, whose module is not beside the recipe")
    if in_reach and (checkpoint := _newest_checkpoint(folder)):
        findings.sees_its_checkpoint = True
        model = (config, objective) if config and objective else None
        refuse_evident_changes(recipe, model, checkpoint, folder, accept_changes)
        findings.add("whether the run's documents, their weights or its initial weights have changed")
    return findings


def _objective(recipe: Recipe, findings: SubmissionFindings) -> ObjectiveCode | None:
    try:
        return load_objective(recipe.full_objective)
    except InputError:
        if recipe.objective.path:
            raise
    findings.add(f"objective.kind {recipe.objective.kind}, which cannot be loaded here")
    return None


def _require_the_code_here(key: str, module: str | None, folder: str | None) -> None:
    """Raise `OutOfReach` for a module that is not here. One that does not go with the job may be on the cluster."""
    if module and not folder and not importlib.util.find_spec(module.partition(".")[0]):
        raise OutOfReach(f"{key}: {module} is not on this machine")


def _require_here(key: str, name: str | None) -> None:
    """Raise `OutOfReach` for a folder or a run that is not on this machine. A hub id is left to the hub."""
    if name and (os.path.isabs(name) or is_run(name)) and not _is_a_folder_here(name):
        raise OutOfReach(f"{key}: {name} is not on this machine")


def _is_a_folder_here(name: str) -> bool:
    location = Reference.of(name).run
    return _is_in_reach(location) and location.is_dir()


def _model(recipe: Recipe, objective: ObjectiveCode) -> tuple[ModelConfig, Codec]:
    recipe = with_vision_stated(recipe)
    config = trained_config(recipe, objective=objective)
    check_layouts(recipe, config)
    check_later_models(recipe, config, objective)
    if (source := recipe.model.source) and os.path.isdir(source) and not is_run(source):
        weights_folder(recipe.model, config)
    template = recipe.data.chat_template
    if template and os.path.isabs(template) and not os.path.exists(template):
        raise OutOfReach(f"data.chat_template: {template} is not on this machine")
    codec = codec_of(recipe, cache_root(None))
    config = trained_config(recipe, codec.new_ids, objective)
    if scorer := PreparedScorer.of(recipe, config, objective, step_source_of(recipe)):
        scorer.check_tokenizer(codec, cache_root(None))
    return config, codec


def _is_here(source: Source) -> bool:
    """Return whether a source can be checked on this machine.

    A relative path always can: if it matches nothing here, it cannot match anything in the job either.
    """
    if source.path is None or not Location.of(source.path).is_local:
        return False
    if not os.path.isabs(source.path) or is_saved_dataset(source.path):
        return True
    try:
        return bool(list_files("", source.path))
    except (InputError, OSError):
        return False


def _newest_checkpoint(folder: RunFolder) -> StoredCheckpoint | None:
    """Return the run's newest checkpoint, unless an earlier release wrote it without a history to compare with."""
    with contextlib.suppress(OSError):
        if (
            checkpoint := next(folder.checkpoints.newest_first(warn_of_damage), None)
        ) and "history" in checkpoint.about:
            return checkpoint
    return None


def refuse_a_live_run(folder: Location, its_jobs: Sequence[Job]) -> None:
    if live := next((job.id for job in its_jobs if not job.has_ended), None):
        raise InputError(
            f"{folder} is already running, as the job {live}; `packtrain status {live}` shows it, and "
            f"`packtrain stop {live}` stops it"
        )
    if _is_in_reach(folder) and (driver := confirmed_driver(folder)):
        raise InputError(
            f"{folder} is already running (process {driver['pid']} on {driver['host']}); `packtrain stop` it, or "
            "change run.dir"
        )
