"""From a prepared run to what its ranks are told: a `RunSpec` once, and a `LayoutPlan` for each set of ranks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from packtrain.checkpoint.about import CODE_OF
from packtrain.data.cache.files import key_of
from packtrain.layout.choice import LayoutChoice
from packtrain.layout.memory import (
    BYTES_PER_VALUE,
    is_plainly_small,
    micro_size,
    most_deferred,
    needed_memory,
    rank_memory,
)
from packtrain.layout.ranks import Layout
from packtrain.node.launch import Generation, Launch, LayoutPlan, RunSpec
from packtrain.preparation.initial_weights import refuse_rounding_a_merge
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.preparation.scorer import PreparedScorer, exact_scoring_settings
from packtrain.recipe.recipe import Recipe

_KEYS_OF_THE_INITIAL_MODEL = ("seed", "model.", "lora.", f"{CODE_OF}model.")


class LaunchPlanner:
    """Plans the ranks that train `iteration`, and all later ones up to a phase that needs other ranks."""

    def __init__(
        self, prepared: PreparedRun, device: str, precision: str, iteration: int = 1, choice: LayoutChoice | None = None
    ) -> None:
        """`choice` settles whatever the recipe leaves open."""
        self._prepared = prepared
        self._iteration = iteration
        config = prepared.config_at(iteration)
        data = prepared.data.plan
        recipe = choice.applied_to(prepared.recipe) if choice else prepared.recipe.with_layout_of(iteration)
        self.run = RunSpec(
            # Dumping the recipe leaves out any in-memory dataset, since the ranks read the token cache.
            Recipe.model_validate(recipe.model_dump()),
            config,
            data,
            prepared.data.iterations,
            device,
            precision,
            source=prepared.source,
            objective=prepared.objective,
            optimizer=prepared.optimizer,
            questions=prepared.questions,
            scored_on={phase.start: _validation_key(prepared, phase.start) for phase in data.phases},
            weights_key=_weights_key(prepared) if config.quantization else "",
            restart=prepared.next_restart(iteration),
            cadence=prepared.data.cadence,
        )

    def plan(
        self,
        layout: Layout,
        memory: int,
        nodes: int = 1,
        capability: int | None = None,
        kept_micro_sizes: Mapping[int, int] = {},
    ) -> LayoutPlan:
        """Choose the micro-batches and the schedule for ranks that can each have `memory` bytes.

        `capability` is the oldest GPU's major compute capability. `kept_micro_sizes` holds what an exact run has made
        of `batch.micro_size: auto` before, by the first iteration of each phase.
        """
        run = self.run
        scorer = self._prepared.scorer
        room = memory - (scorer.resident_bytes(run, self._iteration, layout, capability) if scorer else 0)
        width = BYTES_PER_VALUE[run.precision]
        micro_sizes = {}
        deferred = {}
        for start in self._phase_starts():
            recipe = run.recipe.at(start)
            size = micro_size(recipe, run.config, layout, run.device, width, room, nodes, capability=capability)
            if recipe.train.exact and recipe.batch.micro_size == "auto":
                size = kept_micro_sizes.get(start, size)
            micro_sizes[start] = size
            deferred[start] = most_deferred(
                recipe, run.config, layout, size, run.device, width, room, capability=capability
            )
        plan = LayoutPlan(run, layout, micro_sizes, deferred, capability)
        return replace(plan, scoring=scorer.plan(plan, memory, self._initial_model_key(plan))) if scorer else plan

    def launch(self, plan: LayoutPlan, generation: Generation) -> Launch:
        """Return what the ranks are started with. Refuse initial weights that the run's precision would spoil."""
        prepared = self._prepared
        if prepared.fetched_weights and not generation.restore:
            refuse_rounding_a_merge(prepared.recipe, self.run.config, prepared.fetched_weights, self.run.precision)
        return Launch(plan, generation, prepared.entry)

    def _phase_starts(self) -> list[int]:
        """Return the first iteration of each phase that has this layout."""
        run = self.run
        began = max((start for start in self._prepared.recipe.restarts if start <= self._iteration), default=1)
        starts = {phase.start for phase in run.data.phases if phase.start >= began}
        starts.add(run.data.phase(self._iteration).start)
        return sorted(start for start in starts if not run.restart or start < run.restart)

    def _initial_model_key(self, plan: LayoutPlan) -> str:
        """Hash all that decides the initial model's scores. Stored scores are found by it, so it must never change."""
        run = self.run
        layout = plan.layout
        identity = self._prepared.identity
        initial = {key: value for key, value in identity.items() if key.startswith(_KEYS_OF_THE_INITIAL_MODEL)}
        if not run.recipe.model.reset_tokens:
            del initial["model.reset_tokens"]
        if run.config is not self._prepared.config:
            initial["the config of the phase"] = run.config.written
        if run.recipe.train.exact:
            initial["exact"] = 1, 1, 1, run.device, run.precision  # the ones keep the keys of earlier releases' stores
            initial |= exact_scoring_settings(plan)
            initial |= {"exact at the context size": layout.context} if layout.context > 1 else {}
        return key_of(sorted(initial.items()))


def _validation_key(prepared: PreparedRun, iteration: int) -> str:
    """Hash what decides the figure that ranks the checkpoints. A branch ranks its own, apart from its parent's."""
    recipe = prepared.recipe.at(iteration)
    planner = prepared.data.planner
    if best_by := recipe.checkpoint.best_by:
        name = best_by.partition(".")[0]
        return key_of(prepared.questions.digests(name), recipe.run.parent)
    corpora = planner.training[: len(recipe.data.sources)] if planner.held_out else planner.apart
    digests = sorted(corpus.description["digest"] for corpus in corpora)
    packings = planner.validation(recipe)
    lost = [sum(planner.counts[packing.key][key] for packing in packings) for key in ("truncated", "dropped")]
    settings = planner.held_out, recipe.train.validate_samples, lost, prepared.objective.kind
    return key_of(digests, settings, recipe.run.parent)


def _weights_key(prepared: PreparedRun) -> str:
    """Hash the initial weights. Runs that start from the same stored weights get the same key, whatever their seeds."""
    config = prepared.config
    made_from = prepared.weights_digest or prepared.recipe.seed, config.written, config.implementation
    return key_of(made_from, prepared.identity["lora.source"])


def memory_warnings(
    plan: LayoutPlan, iteration: int, available: int, scorer: PreparedScorer | None = None
) -> Iterator[str]:
    """Yield a warning for each phase from this iteration on that is estimated to need more than `available` bytes."""
    run = plan.run
    if scorer and plan.scoring:
        yield from scorer.memory_warnings(plan.scoring, available)
        if scorer.is_resident and plan.scoring.second_model:
            available -= plan.scoring.second_model.needed_bytes
    width = BYTES_PER_VALUE[run.precision]
    present = run.data.phase(iteration).start
    for start, size in plan.micro_sizes.items():
        recipe = run.recipe.at(start)
        room = available - needed_memory(0, run.device)
        if is_plainly_small(recipe, run.config, plan.layout, size, room):
            continue
        deferred = plan.deferred(start)
        memory = rank_memory(
            recipe, run.config, plan.layout, size, run.device, width, deferred, capability=plan.capability
        )
        if start >= present and (needed := needed_memory(memory.total, run.device)) > available:
            parts = ", ".join(f"{name} {part / 2**30:.1f}" for name, part in vars(memory).items())
            when = f" in the phase from iteration {start}" if start > present else ""
            yield (
                f"warning: {plan.layout} will probably run out of memory{when}: a rank needs about "
                f"{needed / 2**30:.1f} GiB ({parts}) and has {available / 2**30:.1f}; `packtrain plan` lists the "
                "layouts that fit"
            )
