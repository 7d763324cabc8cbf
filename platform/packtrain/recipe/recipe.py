"""The recipe: loading it, overriding it, and saying where it is wrong."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    ValidationError,
    field_serializer,
    model_validator,
)
from pydantic_core import PydanticCustomError

from packtrain.errors import InputError
from packtrain.recipe import yaml_file
from packtrain.recipe.data import LARGEST_BATCH, Batch, Data, Source
from packtrain.recipe.evaluation import Evaluation
from packtrain.recipe.inputs import INPUT_KEYS
from packtrain.recipe.layout import Memory, Parallel
from packtrain.recipe.learning import ObjectiveSection, Optim
from packtrain.recipe.model import Lora, Model, Moe
from packtrain.recipe.paths import anchor_paths, find_recipe
from packtrain.recipe.phases import CHOOSABLE_KEYS, LAYOUT_KEYS, MOST_PHASES, SOURCE_KEY, Phase, refusal
from packtrain.recipe.running import ONE_LENGTH, Checkpoint, Profile, RunSection, Track, Train
from packtrain.recipe.sampling import Rollouts, Sampler
from packtrain.recipe.sections import Natural, Section
from packtrain.recipe.yaml_file import KeyPath
from packtrain.storage.location import Location

Overrides = Iterable[str] | Mapping[str, Any]
# Overriding one key of a set drops the others, so that `model.preset=tiny` works on any recipe.
_ALTERNATIVES = (
    ("model", {"source", "preset"}),
    ("train", {"iterations", "tokens", "epochs"}),
    ("parallel", {"devices", "data"}),
)
_LAYOUT_SECTIONS = ("parallel", "memory")
UNCONVERTED = "unconverted"  # the key under which `convert` lists the settings that it could not carry over
_STORED_WITHOUT_A_VERSION = {"defaults_version": 1}
_MOST_TOKENS = (1 << 31) - (1 << 16)  # of a micro-batch, with room for its padding
# What holds each of these keys to one version. Another model's or run's would mean nothing.
_REVISIONS: dict[tuple[str, ...], str] = {
    **{tuple(key.split(".")): revision_key.partition(".")[2] for key, revision_key, _, _ in INPUT_KEYS.values()},
    ("run", "from"): "revision",
}


@dataclass(frozen=True)
class _Notes:
    """What a recipe knows beside its values. It has no bearing on whether two are equal."""

    typed: frozenset[str] = field(default=frozenset(), compare=False)
    origin: Location | None = field(default=None, compare=False)
    # Its sections, and the phases that were worked out from them. A copy may have other sections.
    phases: tuple[tuple[object, ...], list[int], dict[int, Recipe]] | None = field(default=None, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Notes, (self.typed, self.origin)


class Recipe(Section):
    """Everything that decides a run's result, and how to lay the run out. Immutable."""

    # A run keeps the defaults that it began with. docs/upgrading.md lists those of version 1.
    defaults_version: Literal[1, 2] = 2
    """Which release's defaults apply. A run that began with version 1 keeps it, and
    [Upgrading](upgrading.md#defaults-that-have-changed) lists the differences."""
    seed: Natural = 0
    """The seed of the initial weights, the sample order and dropout. It decides the result."""
    model: Model
    lora: Lora | None = None
    objective: ObjectiveSection = Field(default_factory=ObjectiveSection)
    rollouts: Rollouts | None = None
    sampler: Sampler = Field(default_factory=Sampler)
    moe: Moe = Field(default_factory=Moe)
    data: Data = Field(default_factory=Data)
    batch: Batch = Field(default_factory=Batch)
    parallel: Parallel = Field(default_factory=Parallel)
    memory: Memory = Field(default_factory=Memory)
    optim: Optim = Field(default_factory=Optim)
    train: Train = Field(default_factory=Train)
    evaluation: Evaluation = Field(default_factory=Evaluation)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    profile: Profile = Field(default_factory=Profile)
    track: Track = Field(default_factory=Track)
    run: RunSection = Field(default_factory=RunSection)
    phases: tuple[Phase, ...] = Field(default=(), max_length=MOST_PHASES)
    """Up to 1,000 [changes](steering.md#phases) that hold from an iteration on. It decides the result."""
    _notes: _Notes = PrivateAttr(_Notes())

    @classmethod
    def _expand(cls, raw: Any) -> Any:
        if not isinstance(raw, dict) or UNCONVERTED not in raw:
            return raw
        if listed := raw[UNCONVERTED]:
            raise _bad_key(
                (UNCONVERTED,),
                "this recipe would train something else than the file that it was converted from "
                f"({'; '.join(map(str, listed)) if isinstance(listed, list) else listed}). Once you have made up for "
                "that, or accept it, remove this key",
            )
        return {key: value for key, value in raw.items() if key != UNCONVERTED}

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        largest_batch = self.largest_batch
        numbers = {phase.start: number for number, phase in enumerate(self.phases)}
        for start, recipe in self.by_phase().items():
            if self.data.sources and not recipe.train.has_a_length:
                is_stated = "train" in self.model_fields_set
                raise _bad_key(("train",), ONE_LENGTH if is_stated else "is missing; add train.iterations")
            problem = _layout_problem(recipe, largest_batch)
            if problem := problem or (None if self.data.sources else _sourceless_problem(recipe)):
                raise _bad_key(("phases", numbers[start]), problem) if start in numbers else ValueError(problem)
        self._check_the_origin_of_the_steps()
        if self.train.exact and self.train.compile is True:
            raise ValueError(
                "train.exact cannot be had with train.compile, whose kernels depend on the shapes that a rank saw "
                "first; remove one of them"
            )
        if self.objective.kind == "reward" and (self.evaluation.tasks or self.evaluation.prompts):
            raise _bad_key(
                ("evaluation",), "needs a model that predicts tokens, which a reward model does not; remove it"
            )
        best_by = self.checkpoint.best_by
        if best_by and best_by not in self.evaluation.accuracies:
            known = ", ".join(self.evaluation.accuracies) or "none, since there are no evaluation.tasks"
            raise _bad_key(("checkpoint", "best_by"), f"{best_by} is no task's accuracy; those are {known}")
        if self.checkpoint.keep_best and not self.data.validation and not best_by:
            raise ValueError(
                "checkpoint.keep_best goes by the validation loss; set data.validation, or name a task in "
                "checkpoint.best_by"
            )
        self._check_what_is_due()
        return self

    def _check_what_is_due(self) -> None:
        periods = {
            ("train", "validate_every"): self.train.validate_every,
            ("checkpoint", "every"): self.checkpoint.every,
        }
        for key, every in periods.items():
            if every == "epoch" and not self.data.sources:
                raise _bad_key(key, "is epoch, and a run without data.sources has no epochs; give it in iterations")
            if not isinstance(every, str) and 0 < every < 1 and not self.train.has_a_length:
                raise _bad_key(key, f"is the share {every} of the run, which needs a length; add train.iterations")
        if self.train.patience and not (self.data.validation or self.checkpoint.best_by):
            problem = "goes by the validation loss; set data.validation, or name a task in checkpoint.best_by"
            raise _bad_key(("train", "patience"), problem)
        if self.train.patience and not self.checkpoint.best_kept:
            raise _bad_key(("train", "patience"), "would lose the best checkpoint; set checkpoint.keep_best=1")

    def _check_the_origin_of_the_steps(self) -> None:
        if self.rollouts is None:
            for key in ("keep_steps", "replay") if self.data.sources else ():
                if getattr(self.data, key) is not None:
                    problem = f"has sources and {key}, which is for the steps of a packtrain.Trainer or of rollouts"
                    raise _bad_key(("data",), f"{problem}; keep one")
            return
        if self.objective.kind != "policy" and ":" not in self.objective.kind:
            raise _bad_key(("rollouts",), f"cannot train the {self.objective.kind} objective; add objective: policy")
        if not self.data.sources:
            raise _bad_key(("rollouts",), "takes its prompts from data.sources; add those")
        if self.data.validation:
            raise _bad_key(
                ("data", "validation"),
                "cannot be had with rollouts, whose prompts have no answers to take a loss of; list held-out prompts "
                "in evaluation.tasks, with a score",
            )
        if any(each.train.tokens for each in self.by_phase().values()):
            raise _bad_key(("train", "tokens"), "cannot be had with rollouts; use train.iterations or train.epochs")

    @property
    def has_samplers(self) -> bool:
        """Whether the run starts samplers with its ranks. Any other `Trainer` starts them when it first samples."""
        return bool(self.rollouts) or (not self.data.sources and self.sampler != Sampler())

    @property
    def full_objective(self) -> ObjectiveSection:
        """The objective's section, with the default that other sections decide: the length that dr_grpo divides by."""
        if self.objective.loss != "dr_grpo" or self.objective.max_tokens:
            return self.objective
        length = self.rollouts.max_tokens if self.rollouts else self.data.seq_len
        return self.objective.model_copy(update={"max_tokens": length})

    @field_serializer(*_LAYOUT_SECTIONS, mode="wrap")
    def _without_open_keys(self, section: Section, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave the open keys out of a dump. Written with their defaults, they would be read back as stated."""
        values = {key: value for key, value in dump(section).items() if key != "accelerators" or value}
        if self.parallel.devices or any(phase.set.get("parallel.devices") for phase in self.phases):
            return {key: value for key, value in values.items() if key in section.model_fields_set}
        return values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and super().__eq__(other) and self.open_keys == other.open_keys

    @property
    def open_keys(self) -> frozenset[str]:
        """The dotted keys of `parallel` and `memory` that the run chooses: none without `parallel.devices`."""
        if self.parallel.devices is None:
            return frozenset()
        stated = {f"{name}.{key}" for name in _LAYOUT_SECTIONS for key in getattr(self, name).model_fields_set}
        return frozenset(CHOOSABLE_KEYS) - stated

    def layout_settings(self) -> dict[str, Any]:
        """Return every key of `parallel` and `memory` in its dotted form, with None for an open one."""
        values = dotted({name: getattr(self, name).model_dump(mode="json") for name in _LAYOUT_SECTIONS})
        return values | dict.fromkeys(self.open_keys)

    @property
    def micro_size(self) -> int | Literal["auto"]:
        """`batch.micro_size`, or 1 where an exact run has no sources to choose it by.

        Such a run's steps have unknown sizes, and its replay may have any layout.
        """
        is_forced = self.batch.micro_size == "auto" and self.train.exact and not self.data.sources
        return 1 if is_forced else self.batch.micro_size

    @property
    def has_only_its_own_steps(self) -> bool:
        """Whether the recipe names neither sources nor a run to replay, so that its steps are those that it stores."""
        return not self.data.sources and not self.data.replay

    @property
    def overlong(self) -> str:
        """What happens to a conversation that is longer than a sample: `data.overlong`, or its default."""
        return self.data.overlong or ("truncate" if self.defaults_version == 1 else "error")

    @property
    def typed(self) -> frozenset[str]:
        """The dotted keys that overrides have set. Steering takes their values as meant for the next iteration."""
        return self._notes.typed

    @property
    def origin(self) -> Location | None:
        """The run whose own recipe.yaml this was loaded from, if it was."""
        return self._notes.origin

    def untyped(self, origin: Location | None = None) -> Recipe:
        """Return a copy that remembers no overrides, as if it had been read from a file or from the run `origin`."""
        copy = self.model_copy()
        copy._notes = _Notes(origin=origin, phases=self._notes.phases)
        return copy

    def by_phase(self) -> Mapping[int, Recipe]:
        """Return the recipe that holds in each phase, by its first iteration. These have no phases themselves."""
        return self._phases()[1]

    def _phases(self) -> tuple[list[int], dict[int, Recipe]]:
        sections = tuple(vars(self).values())
        known = self._notes.phases
        if known is None or not all(map(operator.is_, sections, known[0])):
            recipes = self._work_out_the_phases()
            known = sections, list(recipes), recipes
            self._notes = replace(self._notes, phases=known)
        return known[1:]

    def _work_out_the_phases(self) -> dict[int, Recipe]:
        current = self.model_copy(update={"phases": ()})
        current._notes = _Notes()
        recipes = {1: current}
        for number, phase in enumerate(self.phases):
            if number and phase.start <= (earlier := self.phases[number - 1].start):
                problem = f"is {phase.start}, but the phase before starts at {earlier}; list them in order, each once"
                raise _bad_key(("phases", number, "start"), problem)
            recipes[phase.start] = current = _with_changes(current, phase, ("phases", number, "set"))
        return recipes

    def at(self, iteration: int) -> Recipe:
        """Return the recipe that holds in this iteration."""
        starts, recipes = self._phases()
        return recipes[starts[max(bisect.bisect(starts, iteration) - 1, 0)]]

    @property
    def restarts(self) -> list[int]:
        """The first iteration of each phase that needs new ranks, since it changes the layout or the model."""
        phases = self.by_phase().items()
        settings = [(start, (each.parallel, each.memory, each.open_keys, each.model)) for start, each in phases]
        return [start for (_, before), (start, after) in itertools.pairwise(settings) if before != after]

    def with_layout_of(self, iteration: int) -> Recipe:
        """Return a copy in which every phase has the `parallel` and `memory` settings of this iteration."""
        now = self.at(iteration)
        phases = [
            phase.model_copy(update={"set": changes})
            for phase in self.phases
            if (changes := {key: value for key, value in phase.set.items() if key not in LAYOUT_KEYS})
        ]
        return self.model_copy(update={"parallel": now.parallel, "memory": now.memory, "phases": tuple(phases)})

    @property
    def largest_batch(self) -> int:
        """The most samples in any step. Without sources, a step may have any number of rows."""
        if not self.data.sources:
            return LARGEST_BATCH
        return max(phase.batch.global_size for phase in self.by_phase().values())

    @property
    def most_useful_replicas(self) -> int:
        """The most replicas that can be of use. Further ones would have no rows and hold no expert that is needed."""
        return self.parallel.in_whole_steps(self.largest_batch)

    def sources_by_key(self) -> dict[str, Source]:
        """Return every source of training or validation data, under the key that overrides it."""
        sources = {f"data.sources.{index}": source for index, source in enumerate(self.data.sources)}
        known = len(sources)
        recipes = self.by_phase()
        for number, phase in enumerate(self.phases):
            added = list(enumerate(recipes[phase.start].data.sources[known:], known))
            sources |= {f"phases.{number}.set.data.sources.{index}": source for index, source in added}
            known += len(added)
        separate = self.data.validation if isinstance(self.data.validation, tuple) else ()
        return sources | {f"data.validation.{index}": source for index, source in enumerate(separate)}

    @classmethod
    def load(cls, path_or_name: str | os.PathLike[str], overrides: Overrides | None = None) -> Recipe:
        """Read a file, a run's recipe or a shipped one. Overrides are `KEY=VALUE` strings, or a mapping of dotted
        keys."""
        if not isinstance(path_or_name, str | os.PathLike):
            raise InputError(
                f"Recipe.load takes a file or a shipped recipe's name, and not a {type(path_or_name).__name__}; "
                "for a mapping of keys, use Recipe(**mapping)"
            )
        path = find_recipe(os.fspath(path_or_name))
        is_from_a_run = path.name == "recipe.yaml" and path.size() and (path.parent / "run.json").size()
        if is_from_a_run:
            raw, lines = yaml_file.parse_stored(path.read(), str(path))
        else:
            raw, lines = yaml_file.parse(yaml_file.read(path, str(path)), str(path))
        if not isinstance(raw, dict):
            raise InputError(f"{path} must hold keys such as model, data and train; see the quickstart recipe")
        if is_from_a_run:  # wherever it now lies
            raw = _as_it_was_meant(raw)
            _assign(raw, "run.dir", str(path.parent))
        notes = _Notes(origin=path.parent if is_from_a_run else None)
        recipe = _validated(raw, overrides, str(path), lines, notes)
        recipe = recipe.with_the_steps_of(path.parent) if is_from_a_run else recipe
        return recipe.anchored(Path(path.path) if path.is_local else None)

    def with_the_steps_of(self, run: Location) -> Recipe:
        """Point a run's own recipe at the run's stored steps, so that it replays the run in any other folder too."""
        return self.override({"data.replay": str(run)}) if self.has_only_its_own_steps else self

    @classmethod
    def from_stored(cls, keys: Mapping[str, Any]) -> Recipe:
        """Build a recipe from the keys that a run or a checkpoint of any release has stored."""
        return cls.model_validate(_as_it_was_meant(keys))

    @classmethod
    def stored(cls, run: Location) -> Recipe | None:
        """Read the recipe of a run's latest start as it was written. Return None if it is missing or cannot be read."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            return _parsed((run / "recipe.yaml").read())
        return None

    def override(self, overrides: Overrides) -> Recipe:
        """Return a copy of the recipe with these keys changed."""
        return _validated(_raw(self), overrides, "the recipe", {}, self._notes)

    def anchored(self, origin: Path | None = None) -> Recipe:
        """Return a copy of the recipe whose local paths are absolute and which names a run folder."""
        return self.override(anchor_paths(self, origin))

    def by_key(self) -> dict[str, Any]:
        """Return the values that are set, under their dotted keys."""
        return dotted(self.model_dump(mode="json", exclude_none=True))

    def to_yaml(self) -> str:
        return yaml_file.dump(self.model_dump(mode="json", exclude_none=True))


def _layout_problem(recipe: Recipe, largest_batch: int) -> str | None:
    """Return what is wrong with the layout in the recipe of one phase, or None."""
    parallel = recipe.parallel
    if parallel.devices is None and parallel.replicas[0] > parallel.in_whole_steps(largest_batch):
        return (
            f"parallel.data asks for {parallel.replicas[0]} replicas but batch.global_size is {largest_batch}; "
            "use at most that many, or a larger batch"
        )
    if recipe.memory.offload and parallel.zero == 0:
        return "memory.offload moves ZeRO's partition, and parallel.zero is 0; use parallel.zero=1"
    most_rows = _MOST_TOKENS // recipe.data.seq_len
    if recipe.batch.micro_size != "auto" and min(recipe.batch.micro_size, recipe.batch.global_size) > most_rows:
        return (
            f"batch.micro_size is {recipe.batch.micro_size}, and attention cannot count that many samples' tokens in "
            f"32 bits; use {most_rows} or less"
        )
    return None


def _sourceless_problem(recipe: Recipe) -> str | None:
    """Return what is wrong with one phase of a recipe that begins without sources, or None."""
    optim = recipe.optim
    if recipe.data.sources:
        return "a run without data.sources takes its rows from packtrain.Trainer, so no phase can add a source"
    if recipe.train.tokens or recipe.train.epochs:
        return "data.sources is missing; add it, or give a packtrain.Trainer's length as train.iterations"
    needs_a_length = {
        "schedule": optim.schedule in ("linear", "wsd"),
        "decay_start": optim.decay_start,
        "warmup": optim.warmup != "auto" and 0 < optim.warmup < 1,
    }
    if not recipe.train.iterations and (key := next((key for key, needs in needs_a_length.items() if needs), None)):
        return f"optim.{key} is {getattr(optim, key)}, which needs the run's length; add train.iterations"
    return None


@functools.lru_cache(4)
def _parsed(content: bytes) -> Recipe:
    """Parse a stored recipe. The result is cached, since a start looks at its run's recipe several times."""
    return Recipe.from_stored(yaml_file.parse_stored(content, "recipe.yaml")[0])


def _as_it_was_meant(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored recipe's keys, with the version of its defaults and without layout keys that nobody stated.

    A recipe without `parallel.devices` is stored with every default spelt out. If those counted as stated, adding
    `parallel.devices` to it later would leave nothing to choose.
    """
    keys = {**_STORED_WITHOUT_A_VERSION, **stored}
    try:
        phases = keys.get("phases") or ()
        if keys["parallel"].get("devices") or any(phase["set"].get("parallel.devices") for phase in phases):
            return keys
        for name, defaults in zip(_LAYOUT_SECTIONS, (dict(Parallel()), dict(Memory())), strict=True):
            keys[name] = {key: value for key, value in keys[name].items() if (key, value) not in defaults.items()}
    except (KeyError, TypeError, AttributeError):  # edited by hand; validation will name what is wrong
        pass
    return keys


def dotted(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def _raw(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe as plain values that may be changed, with any in-memory dataset still in its place."""
    raw = recipe.model_dump(mode="json") | _stated_layout(recipe, _LAYOUT_SECTIONS)
    raw["data"]["sources"] = [dict(source) for source in recipe.data.sources]
    if isinstance(recipe.data.validation, tuple):
        raw["data"]["validation"] = [dict(source) for source in recipe.data.validation]
    raw["phases"] = [{"start": phase.start, "set": dict(phase.set)} for phase in recipe.phases]
    return raw


def _stated_layout(recipe: Recipe, names: Iterable[str]) -> dict[str, Any]:
    """Return only the stated keys of `parallel` and `memory`, so that setting `parallel.devices` opens the others."""
    sections = (name for name in names if name in _LAYOUT_SECTIONS)
    return {name: getattr(recipe, name).model_dump(mode="json", exclude_unset=True) for name in sections}


def _bad_key(path: KeyPath, problem: str) -> PydanticCustomError:
    where = ".".join(map(str, path))
    return PydanticCustomError("bad_key", "{where}: {problem}", {"path": path, "where": where, "problem": problem})


def _with_changes(recipe: Recipe, phase: Phase, place: KeyPath) -> Recipe:
    names = {key.partition(".")[0] for key in phase.set}
    known = len(recipe.data.sources)
    raw = recipe.model_dump(mode="json", include=names - {"data"}) | _stated_layout(recipe, names)
    added = sorted(
        {int(found[1]) for key in phase.set if (found := SOURCE_KEY.fullmatch(key)) and int(found[1]) >= known}
    )
    if "data" in names:  # the sources that it leaves alone need not be checked again
        changed = {int(found[1]) for key in phase.set if (found := SOURCE_KEY.fullmatch(key))}
        sources = [dict(each) if number in changed else each for number, each in enumerate(recipe.data.sources)]
        raw["data"] = dict(recipe.data) | {"sources": [*sources, *({} for _ in added)]}
    for key, value in phase.set.items():
        if problem := refusal(key, known):
            raise _bad_key((*place, key), problem)
        if (found := SOURCE_KEY.fullmatch(key)) and int(found[1]) >= known + len(added):
            raise _bad_key((*place, key), f"there are {known} sources, so a new one is data.sources.{known}")
        _assign(raw, key, value)
    if "model" in names:
        _state_the_rope_once(raw["model"]["config"], phase, place)
    sections: dict[str, Section] = {}
    for name in names:
        try:
            sections[name] = getattr(recipe, name).model_validate(raw[name])
        except ValidationError as error:
            path, problem = _explain(error, raw[name])
            raise _bad_key((*place, ".".join(map(str, (name, *path)))), problem) from None
    return recipe.model_copy(update=sections)


def _state_the_rope_once(config: dict[str, Any], phase: Phase, place: KeyPath) -> None:
    """Keep a phase from leaving the RoPE settings in the config in both of their spellings.

    Transformers 5 has `rope_parameters` for what were `rope_theta` and `rope_scaling`.
    """
    older = [key for key in ("rope_theta", "rope_scaling") if f"model.config.{key}" in phase.set]
    if older and "rope_parameters" in config:
        raise _bad_key((*place, f"model.config.{older[0]}"), "the recipe states rope_parameters; set that whole")
    if "model.config.rope_parameters" in phase.set:
        config.pop("rope_theta", None)
        config.pop("rope_scaling", None)


def _validated(
    raw: dict[str, Any], overrides: Overrides | None, name: str, lines: dict[KeyPath, int], notes: _Notes
) -> Recipe:
    pairs = list(_pairs(overrides or ()))
    overridden = [_assign(raw, key, value) for key, value in pairs]
    try:
        recipe = Recipe.model_validate(raw)
        typed = notes.typed.union(key.strip().lower() for key in dotted(dict(pairs)))
        recipe._notes = replace(recipe._notes, typed=typed, origin=notes.origin)
        return recipe
    except ValidationError as error:
        path, problem = _explain(error, raw)
    if any(path[: len(each)] == each or (path and each[: len(path)] == path) for each in overridden):
        where = f"{name}, with its overrides"
    else:
        line = next((lines[path[:n]] for n in range(len(path), 0, -1) if path[:n] in lines), None)
        where = f"{name}, line {line}" if line else name
    raise InputError(f"{where}: {'.'.join(map(str, path))}{': ' if path else ''}{problem}")


def first_problem(raw: dict[str, Any]) -> tuple[str, str] | None:
    """Return the dotted key at which this is no valid recipe and the reason, or None if it is valid.

    The key is empty where sections disagree.
    """
    try:
        Recipe.model_validate(raw)
    except ValidationError as error:
        path, problem = _explain(error, raw)
        return ".".join(map(str, path)), problem
    return None


def _pairs(overrides: Overrides) -> Iterable[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        yield from overrides.items()
        return
    for text in [overrides] if isinstance(overrides, str) else overrides:
        key, mark, value = text.partition("=")
        if not mark or not key:
            raise InputError(f"the override {text!r} must be KEY=VALUE, such as train.iterations=100")
        yield key, yaml_file.parse(value, f"the override {key}", _words(key))[0]


def _words(key: str) -> tuple[str, ...]:
    if key.count(".") >= yaml_file.MAX_DEPTH:
        raise InputError(f"an override's key is nested deeper than {yaml_file.MAX_DEPTH}")
    words: tuple[str, ...] = ()
    for word in key.strip().split("."):
        words += (yaml_file.spelling_of_key(word, words),)
    return words


def _assign(raw: dict[str, Any], key: str, value: Any) -> KeyPath:
    *parents, last = words = _words(key)
    node: Any = raw
    path: list[str | int] = []
    for word in words:
        step: Any = word
        if isinstance(node, list):
            if not word.isdecimal() or int(word) >= len(node):
                raise InputError(f"the override {key}: {word} must be a position from 0 to {len(node) - 1}")
            step = int(word)
        elif not isinstance(node, dict):
            raise InputError(f"the override {key}: {'.'.join(map(str, path))} is a single value; set it whole")
        path.append(step)
        if len(path) < len(words):
            child = node[step] if isinstance(node, list) else node.get(step)
            if isinstance(child, str) and (isinstance(step, int) or step == "objective"):  # their short forms
                child = {"kind" if step == "objective" else "path": child}
            child = None if child is True and step == "lora" else child
            node[step] = {} if child is None else list(child) if isinstance(child, tuple) else child
            node = node[step]
    if words in _REVISIONS and node.get(last) != value:
        node.pop(_REVISIONS[words], None)
    if last == "hub" and words[0] in ("data", "evaluation") and isinstance(node, dict) and node.get(last) != value:
        node.pop("revision", None)
    for section, keys in _ALTERNATIVES:
        if parents == [section] and last in keys and value is not None:
            node.update(dict.fromkeys(keys))
    node[path[-1]] = dict(value) if isinstance(value, Mapping) else value
    return tuple(path)


def _explain(error: ValidationError, raw: dict[str, Any]) -> tuple[KeyPath, str]:
    """Return the most telling of pydantic's complaints, with its key. A union complains once for each of its forms."""
    found = []
    for each in error.errors():
        node: Any = raw
        path: list[str | int] = []
        for step in each["loc"]:
            in_list = isinstance(node, list | tuple) and isinstance(step, int) and step < len(node)
            if in_list or (isinstance(node, dict) and step in node):
                node = node[step]
                path.append(step)
        message = each["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
        if each["type"] == "bad_key":
            return each["ctx"]["path"], each["ctx"]["problem"]
        if each["type"] == "unknown_key":
            return (*path, each["ctx"]["key"]), message
        if each["type"] == "missing" and isinstance(key := each["loc"][-1], str):
            where = path if node is None else [*path, key]  # a key without a value is in the path already
            return tuple(where), "is missing; add it"
        if not isinstance(node, dict):
            message = message.split(", unable")[0].replace("a valid tuple", "a list")
            message = "must be a mapping of keys" if each["type"] == "model_type" else message
        found.append((tuple(path), message, node))
    deepest, _, node = max(found, key=lambda each: len(each[0]))
    problem = ", or ".join(dict.fromkeys(message for other, message, _ in found if other == deepest))
    return deepest, problem if isinstance(node, dict) else f"{problem} (found {repr(node)[:80]})"
