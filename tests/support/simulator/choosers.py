"""A layout chooser that costs next to nothing, and whose choices change in every axis from one size to the next."""

import functools
import itertools
import random

from packtrain.layout.choice import BatchShape, Candidate, LayoutChoice, TimeParts
from packtrain.layout.ranks import Layout

LARGEST_MICRO_SIZE = 8
_SHAPE = BatchShape(97, 64)


class MadeUpChooser:
    """Each shortage halves the micro-batch size, and each timing shuffles the layouts' speeds a little."""

    def __init__(self, settings):
        self._settings = settings
        self._best = functools.cache(self._choose)
        self._seconds = functools.cache(self._predict)

    def choose(self, devices, lessons, current=None):
        failed = min((each.candidate.micro_size for each in lessons.shortages), default=2 * LARGEST_MICRO_SIZE)
        if any(each.candidate.micro_size == 1 and each.happened_on(devices) for each in lessons.shortages):
            return None
        return self._best(devices.per_node, max(failed // 2, 1), min(len(lessons.timings), 3))

    def in_phase_of(self, iteration):
        return self

    def carried_over(self, choice, devices, lessons):
        return choice

    def seconds(self, choice, devices, lessons):
        return self._seconds(choice.layout, min(len(lessons.timings), 3))

    def why_none(self, devices, lessons):
        return "no layout fits"

    def _predict(self, layout, timings):
        return random.Random(f"{layout} {timings}").uniform(1, 1.6) / layout.world_size

    def _choose(self, per_node, micro_size, timings):
        settings = self._settings
        further = ((1, 2), (1, 2, 3)) if settings.chooses_its_layout else ((1,), (1,))
        layouts = []
        for wider, deeper in itertools.product(*further):
            tensor = settings.group_size * wider
            replicas = sum(size // tensor for size in per_node) // (settings.stages * deeper)
            if replicas := replicas - replicas % settings.step:
                layouts.append(Layout(tensor, settings.stages * deeper, replicas, settings.step))
        if not (layout := min(layouts, key=lambda each: self._seconds(each, timings), default=None)):
            return None
        seconds = self._seconds(layout, timings)
        described = Candidate(layout, micro_size=micro_size), _SHAPE, 0, TimeParts(seconds, 0, 0), seconds, 0, "made up"
        return LayoutChoice(layout, None, None, ((_SHAPE, micro_size),), *described)
