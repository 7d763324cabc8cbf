"""Chooses a run's layout for the devices that it has. It is pure arithmetic, which `plan` and the run share.

chooser = LayoutChooser(recipe, config)
choice = chooser.choose(Devices((8, 8), 80 << 30, gpu=named_gpu("H100")), Lessons())
ranks_recipe = choice.applied_to(recipe)
"""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from packtrain.layout.assessing import Assessor, memory_of_a_rank
from packtrain.layout.candidates import SearchSpace
from packtrain.layout.choice import BatchShape, Candidate, LayoutChoice
from packtrain.layout.devices import Devices, UsableNode
from packtrain.layout.exact_layouts import keeps_the_bits
from packtrain.layout.lessons import Lessons, Shortage
from packtrain.layout.memory import needed_memory
from packtrain.layout.ranks import Layout
from packtrain.layout.search import Search, Timed, with_fewer_replicas
from packtrain.recipe.phases import CHOOSABLE_KEYS
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.running import ENDLESS
from packtrain_models.config import ModelConfig

__all__ = ["Devices", "LayoutChoice", "LayoutChooser", "Lessons", "UsableNode"]

_LEANER = 0.85  # after a shortage, the next choice has at most this share of the tensors' bytes, if any has
_WORTH_A_CHANGE = 0.05  # the present choice stays unless another is predicted to be faster by this share


class LayoutChooser:
    """Chooses for the ranks that train `iteration`, and all later ones up to a phase that needs other ranks.

    `recipe` is the whole run's, with its phases. `precision` replaces `train.precision` once the run has settled it.
    `teacher` is the config of a teacher that stays on the ranks. `kept_micro_sizes` holds an exact run's micro-batch
    sizes so far, by the first iteration of each phase.
    """

    def __init__(
        self,
        recipe: Recipe,
        config: ModelConfig,
        iteration: int = 1,
        *,
        last_iteration: int = ENDLESS,
        precision: str | None = None,
        teacher: ModelConfig | None = None,
        kept_micro_sizes: Mapping[int, int] = {},
    ) -> None:
        self._recipe = recipe
        self._config = config
        self._teacher = teacher
        self._precision = precision or recipe.train.precision
        self._is_open = recipe.at(iteration).parallel.devices is not None
        stop = min([last_iteration + 1, *(start for start in recipe.restarts if start > iteration)])
        first = max(start for start in recipe.by_phase() if start <= max(iteration, 1))
        phases: dict[tuple[BatchShape, int | str], Recipe] = {}
        for start, phase in recipe.by_phase().items():
            if start == first or first < start < stop:
                key = BatchShape.of(phase), phase.batch.micro_size
                if self._is_open and phase.train.exact and phase.batch.micro_size == "auto":
                    size = _exact_micro_size(recipe, max(start, iteration), kept_micro_sizes)
                    phase = phase.model_copy(update={"batch": phase.batch.model_copy(update={"micro_size": size})})
                phases.setdefault(key, phase)
        self._all_phases = phases
        self._by_shape = {BatchShape.of(recipe.at(iteration)): self}
        self._predict_for(recipe.at(iteration))

    def in_phase_of(self, iteration: int) -> LayoutChooser:
        """Return the chooser that predicts for this iteration's batch. Its layouts still suit all of these phases."""
        phase = self._recipe.at(iteration)
        shape = BatchShape.of(phase)
        if shape not in self._by_shape and any(shape == each for each, _ in self._all_phases):
            self._by_shape[shape] = copy.copy(self)
            self._by_shape[shape]._predict_for(phase)
        return self._by_shape.get(shape, self)

    def carried_over(self, choice: LayoutChoice, devices: Devices, lessons: Lessons) -> LayoutChoice:
        """Return a choice that was made in another phase, with its micro-batch size and predictions for this one."""
        if choice.shape == BatchShape.of(self._now):
            return choice
        now = self._assessors(devices.capability, self._is_open and bool(lessons.shortages))[0]
        sizes = dict(choice.micro_sizes)
        candidate = choice.candidate._replace(
            micro_size=sizes.get(now.shape) or now.usual_micro_size(choice.layout, devices)
        )
        search = self._search(devices, lessons)
        sections = {"parallel": choice.parallel, "memory": choice.memory}
        return self._described(
            search, now, search.timed(candidate), sections, sizes, devices, "the run has this layout"
        )

    def _predict_for(self, now: Recipe) -> None:
        self._now = now
        present_first = sorted(self._all_phases.items(), key=lambda each: each[0][0] != BatchShape.of(now))
        self._is_auto = [micro_size == "auto" for (_, micro_size), _ in present_first]
        self._phases = [phase for _, phase in present_first]
        self._assessors = functools.cache(self._new_assessors)
        self._space = functools.cache(self._new_space)
        self._failed_bytes = functools.cache(self._estimate_shortage)
        self._best = functools.lru_cache(1024)(self._choose)

    def choose(self, devices: Devices, lessons: Lessons, current: LayoutChoice | None = None) -> LayoutChoice | None:
        """Return the fastest layout that fits, or None if there is none; `why_none` then has the reason.

        The run's `current` choice is returned again if it still fits and no other is clearly faster. A recipe without
        `parallel.devices` gets as many replicas of its own layout as there is room for, whatever the estimate says.
        """
        best = self._best(devices, lessons)
        if best and current and best != current and self._is_open and self._still_works(current, devices, lessons):
            search = self._search(devices, lessons)
            kept = search.timed(current.candidate)
            if kept.seconds <= best.seconds * (1 + _WORTH_A_CHANGE):
                return self._choice(search, kept, devices, lessons, "no other layout is clearly faster")
        return best

    def seconds(self, choice: LayoutChoice, devices: Devices, lessons: Lessons) -> float:
        """Predict an iteration of an earlier choice, with what the run has learned since."""
        return self._search(devices, lessons).seconds(choice.candidate, choice.deferred)

    def why_none(self, devices: Devices, lessons: Lessons) -> str:
        """Return why `choose` finds nothing for these devices, as a clause for a message."""
        fewest = self._now.parallel.device_range[0]
        if devices.count < fewest:
            return f"the recipe needs at least {_counted(fewest)}, and the cluster has {devices.count}"
        if any(each.happened_on(devices) for each in lessons.shortages):
            return f"the leanest settings that the recipe allows on {_counted(devices.count)} ran out of memory"
        search = self._search(devices, Lessons())
        leanest = search.leanest(self._widest(devices), must_fit=False) if self._is_open else None
        if leanest is None:
            tensor = self._now.parallel.tensor
            return f"the nodes have room for only {devices.groups(tensor)} tensor-parallel groups of {tensor} devices"
        needed, memory = search.needed_bytes(leanest), memory_of_a_rank(leanest.layout, devices)
        if needed <= memory:
            needed = max(each.host_bytes(leanest, devices) for each in self._assessors(devices.capability, False))
            problem = (
                f"{needed / 2**30:,.1f} GiB of host memory on a node and has {(devices.host_memory or 0) / 2**30:,.1f}"
            )
        else:
            problem = f"{needed / 2**30:,.1f} GiB on a rank and has {memory / 2**30:,.1f}"
        return f"no layout fits {_counted(devices.count)}: the leanest ({leanest}) needs {problem}"

    def fewest_that_fit(self, like: Devices, lessons: Lessons) -> int | None:
        """Return the smallest size in the range that a layout fits, on nodes like these. None if no size does."""
        fewest, most = self._now.parallel.device_range

        def fits(count: int) -> bool:
            devices = like.resized(count)
            search = self._search(devices, lessons)
            layouts = self._widest(devices)
            return any(map(search.can_fit_somehow, layouts)) or search.leanest(layouts) is not None

        below, count = fewest - 1, fewest
        while not fits(count):
            if count == most:
                return None
            below, count = count, min(2 * count, most)
        return below + 1 + bisect.bisect_left(range(below + 1, count), True, key=fits)

    def smallest_size_problem(self, like: Devices) -> str | None:
        """Return a sentence if the smallest size of `parallel.devices` cannot fit on nodes like these, or else None."""
        fewest, most = self._now.parallel.device_range
        if not self._is_open or not like.count or (enough := self.fewest_that_fit(like, Lessons())) == fewest:
            return None
        problem = f"parallel.devices starts at {fewest}, but {self.why_none(like.resized(fewest), Lessons())}"
        if enough is None:
            return f"{problem}. No size up to {most} fits; `packtrain plan` says what would"
        return f"{problem}. The run waits whenever it has fewer than {enough}; use parallel.devices=[{enough},{most}]"

    def _new_assessors(self, capability: int | None, is_short_of_memory: bool) -> list[Assessor]:
        phases = self._phases
        if is_short_of_memory and "parallel.schedule" in self._now.open_keys:  # deferring fills what looks free
            parallel = self._now.parallel.model_copy(update={"schedule": "1f1b"})
            phases = [phase.model_copy(update={"parallel": parallel}) for phase in phases]
        return [Assessor(phase, self._config, self._teacher, self._precision, capability) for phase in phases]

    def _new_space(self, device: str) -> SearchSpace:
        now = self._now
        open_keys = (
            now.open_keys - {"memory.offload"} if now.train.exact else now.open_keys
        )  # the host rounds otherwise
        values = {f"{name}.{key}": value for name in ("parallel", "memory") for key, value in getattr(now, name)}
        fixed: dict[str, Any] = {key: values[key] for key in CHOOSABLE_KEYS if key not in open_keys}
        models = [self._config, *([self._teacher] if self._teacher else [])]
        return SearchSpace(
            models,
            device,
            max(phase.data.seq_len for phase in self._phases),
            fixed,
            functools.partial(keeps_the_bits, now, self._config),
        )

    def _estimate_shortage(self, shortage: Shortage, capability: int | None) -> int:
        phase = self._now.model_copy(
            update={
                "batch": self._now.batch.model_copy(update={"global_size": shortage.shape.samples}),
                "data": self._now.data.model_copy(update={"seq_len": shortage.shape.seq_len}),
            }
        )
        assessor = Assessor(phase, self._config, None, self._precision, capability)
        return assessor.tensor_bytes(shortage.candidate, shortage.deferred)

    def _search(self, devices: Devices, lessons: Lessons) -> Search:
        shortages = lessons.shortages if self._is_open else ()
        failed = (self._failed_bytes(each, devices.capability) * each.scale_for(devices) for each in shortages)
        phases = self._assessors(devices.capability, bool(shortages))
        ceiling = _LEANER * min(failed, default=math.inf)
        return Search(self._space(devices.device), phases, devices, lessons.corrections(devices), ceiling)

    def _widest(self, devices: Devices) -> list[Layout]:
        phases = self._phases
        largest = max(each.batch.global_size for each in phases) if self._now.data.sources else ENDLESS
        return list(self._space(devices.device).widest_layouts(devices, self._now.parallel.device_range[1], largest))

    def _still_works(self, choice: LayoutChoice, devices: Devices, lessons: Lessons) -> bool:
        layout = choice.layout
        fewest, most = self._now.parallel.device_range
        has_room = layout.groups <= devices.groups(layout.tensor) and fewest <= layout.world_size <= most
        is_for_this_phase = choice.shape == BatchShape.of(self._now)
        return has_room and is_for_this_phase and self._search(devices, lessons).fits(choice.candidate)

    def _choose(self, devices: Devices, lessons: Lessons) -> LayoutChoice | None:
        fewest = self._now.parallel.device_range[0]
        if devices.count < fewest:
            return None
        if not self._is_open:
            return self._as_stated(devices, lessons)
        search = self._search(devices, lessons)
        widest = self._widest(devices)
        samples = self._now.batch.global_size
        # A layout below the range is the last resort, for a size that the model or the batch cannot fill.
        for least in dict.fromkeys((fewest, 1)):
            layouts = [each for layout in widest for each in with_fewer_replicas(layout, samples, least)]
            if best := search.fastest(layouts):
                leaner = " and is leaner than what ran out of memory" * bool(lessons.shortages)
                return self._choice(search, best, devices, lessons, f"it is the fastest layout that fits{leaner}")
        if not (leanest := search.leanest(widest)):
            return None
        tensor_bytes = self._assessors(devices.capability, bool(lessons.shortages))[0].tensor_bytes(leanest)
        here = (each for each in lessons.shortages if each.happened_on(devices))
        if any(tensor_bytes >= self._failed_bytes(each, devices.capability) for each in here):
            return None
        why = "others ran out of memory" if lessons.shortages else "no layout fits with room to spare"
        return self._choice(search, search.timed(leanest), devices, lessons, f"it is the leanest layout, and {why}")

    def _choice(self, search: Search, timed: Timed, devices: Devices, lessons: Lessons, why: str) -> LayoutChoice:
        now, *_ = phases = self._assessors(devices.capability, bool(lessons.shortages))
        candidate = timed.candidate
        sizes = {
            phase.shape: candidate.micro_size if phase is now else search.micro_size_in(phase, candidate)
            for phase in itertools.compress(phases, self._is_auto)
        }
        return self._described(search, now, timed, candidate.sections(now.phase), sizes, devices, why)

    def _as_stated(self, devices: Devices, lessons: Lessons) -> LayoutChoice | None:
        """Choose for a recipe without `devices`, in which only the replicas and an `auto` micro-batch size may vary."""
        parallel = self._now.parallel
        room = devices.groups(parallel.tensor) // (parallel.context * parallel.pipeline)
        useful = parallel.in_whole_steps(self._recipe.largest_batch)
        replicas = min(parallel.replicas[1], room - room % parallel.expert, useful)
        if replicas < parallel.replicas[0]:
            return None
        layout = Layout.of(parallel, replicas)
        phases = self._assessors(devices.capability, False)
        stated = Candidate.as_stated(self._now, layout, 1)
        shortages = [each for each in lessons.shortages if _differ_only_in_size(each.candidate, stated)]
        sizes = _halved_micro_sizes(phases, layout, devices, shortages)
        candidate = stated._replace(
            micro_size=sizes.get(phases[0].shape) or phases[0].usual_micro_size(layout, devices)
        )
        here = (each for each in shortages if each.happened_on(devices) and each.shape == phases[0].shape)
        if any(each.candidate.micro_size <= candidate.micro_size for each in here):
            return None
        search = self._search(devices, lessons)
        why = "a larger micro-batch ran out of memory" if sizes else "the recipe states this layout"
        sections = {"parallel": parallel, "memory": self._now.memory}
        return self._described(search, phases[0], search.timed(candidate), sections, sizes, devices, why)

    def _described(
        self,
        search: Search,
        now: Assessor,
        timed: Timed,
        sections: Mapping[str, Any],
        sizes: Mapping[BatchShape, int],
        devices: Devices,
        why: str,
    ) -> LayoutChoice:
        seconds, candidate, deferred = timed
        layout = candidate.layout
        memory = memory_of_a_rank(layout, devices)
        bound = now.most_bytes(candidate)
        is_small = bound < memory and needed_memory(int(bound), devices.device) < memory
        tensor_bytes = int(bound) if is_small else now.tensor_bytes(candidate, deferred)
        needed = needed_memory(tensor_bytes, devices.device) + now.teacher_bytes(candidate)
        figures = (
            f"{seconds:.3g} s an iteration and {'under ' * is_small}{needed / 2**30:.1f} of {memory / 2**30:.1f} GiB"
        )
        reason = f"{candidate} on {layout.world_size} of {_counted(devices.count)}: {why} (predicted: {figures})"
        return LayoutChoice(
            layout,
            sections["parallel"],
            sections["memory"],
            tuple(sorted(sizes.items())),
            candidate,
            now.shape,
            deferred,
            search.parts(candidate, deferred),
            seconds,
            needed,
            reason,
            is_small,
        )


def _exact_micro_size(recipe: Recipe, iteration: int, kept: Mapping[int, int]) -> int:
    """Return what `auto` comes to in an exact run. The bits depend on it, so it must not depend on the devices."""
    began = max((start for start in kept if start <= iteration), default=1)
    return kept.get(began, 1) if BatchShape.of(recipe.at(began)) == BatchShape.of(recipe.at(iteration)) else 1


def _halved_micro_sizes(
    phases: Sequence[Assessor], layout: Layout, devices: Devices, shortages: Sequence[Shortage]
) -> dict[BatchShape, int]:
    """Return `auto` micro-batch sizes with at most half the tokens of any that ran out of memory."""
    failed = [each.candidate.micro_size * each.shape.seq_len * each.scale_for(devices) for each in shortages]
    return {
        phase.shape: max(min(phase.usual_micro_size(layout, devices), int(min(failed)) // 2 // phase.shape.seq_len), 1)
        for phase in phases
        if failed and phase.phase.batch.micro_size == "auto" and not phase.phase.train.exact
    }


def _differ_only_in_size(one: Candidate, other: Candidate) -> bool:
    """Return whether two candidates are the same but for the number of replicas and the micro-batch size."""
    alike = one._replace(layout=replace(one.layout, data=other.layout.data), micro_size=other.micro_size)
    return alike == other


def _counted(devices: int) -> str:
    return f"{devices} device{'s' * (devices != 1)}"
