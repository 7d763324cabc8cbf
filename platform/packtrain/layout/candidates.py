"""Lists the layouts and settings that a recipe and its model allow. `plan` and the run both search these."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from packtrain.layout.choice import Candidate
from packtrain.layout.devices import Devices
from packtrain.layout.ranks import Layout, layout_refusal, most_expert_ranks
from packtrain.recipe.layout import MOST_CONTEXT_RANKS
from packtrain_models.config import ModelConfig
from packtrain_models.devices.sizes import DEVICES

_MOST_STAGES = 32
_ALWAYS_TRIED = 8  # context and expert sizes up to this are tried even where they leave devices over
_RECOMPUTATIONS = ("none", "selective", "full")


class SearchSpace:
    """Holds what may be varied. `fixed` has the values of the dotted keys that may not.

    Every one of `models` must take the layout, and `is_wanted` must accept it. The first model is the one that trains.
    """

    def __init__(
        self,
        models: Sequence[ModelConfig],
        device: str,
        longest_sample: int,
        fixed: Mapping[str, Any],
        is_wanted: Callable[[Layout], bool],
    ) -> None:
        self._models = models
        self._device = DEVICES[device]
        self._longest = longest_sample
        self._fixed = fixed
        self._is_wanted = is_wanted
        self._is_allowed: dict[Layout, bool] = {}

    def _values(self, key: str, choices: Sequence[Any]) -> Sequence[Any]:
        return [self._fixed[key]] if key in self._fixed else choices

    def widest_layouts(self, devices: Devices, most_devices: int, largest_batch: int) -> Iterator[Layout]:
        """Yield each possible shape of a replica, with as many replicas as have devices and rows."""
        config = self._models[0]
        most_context = min(max(self._longest // self._device.shortest_share, 1), MOST_CONTEXT_RANKS)
        most_stages = min(config.num_hidden_layers, _MOST_STAGES) if self._fixed.get("parallel.zero", 1) < 2 else 1
        experts = most_expert_ranks(config)
        on_a_node = {min(size, most_devices) for size in devices.per_node}
        for tensor in self._values("parallel.tensor", _sizes(on_a_node, max(on_a_node, default=0))):
            groups = min(devices.groups(tensor), most_devices // tensor)
            for context in self._values("parallel.context", _sizes({groups}, min(most_context, groups), _ALWAYS_TRIED)):
                for pipeline in self._values("parallel.pipeline", range(1, min(groups // context, most_stages) + 1)):
                    room = groups // (context * pipeline)
                    for expert in self._values(
                        "parallel.expert", _sizes({room, experts}, min(room, experts), _ALWAYS_TRIED)
                    ):
                        replicas = min(room - room % expert, largest_batch + -largest_batch % expert)
                        if replicas and self._allows(Layout(tensor, pipeline, expert, expert, context)):
                            yield Layout(tensor, pipeline, replicas, expert, context)

    def _allows(self, layout: Layout) -> bool:
        if layout not in self._is_allowed:
            is_refused = any(layout_refusal(layout, model) for model in self._models)
            self._is_allowed[layout] = not is_refused and self._is_wanted(layout)
        return self._is_allowed[layout]

    def sequence_settings(self, layout: Layout) -> Sequence[bool]:
        return self._values("parallel.sequence", (False, True) if layout.tensor > 1 else (False,))

    def _savings(self, layout: Layout) -> list[list[dict[str, Any]]]:
        """Return the independent ways to save memory. Each lists its settings from the fastest to the leanest."""
        stages = self._values("parallel.zero", (1, 2, 3) if layout.pipeline == 1 and layout.holders > 1 else (1,))
        may_offload = self._device.has_own_memory
        offloads = self._values("memory.offload", (False, True) if may_offload and stages[0] else (False,))
        recomputations = self._values("memory.recompute", _RECOMPUTATIONS)
        activations = [{"recompute": each, "offload_activations": False} for each in recomputations]
        offloaded = {"recompute": recomputations[-1], "offload_activations": True}
        if self._fixed.get("memory.offload_activations"):
            activations = [offloaded]
        elif may_offload and "memory.offload_activations" not in self._fixed and recomputations[-1] == "full":
            activations.append(offloaded)
        return [[{"zero": each} for each in stages], activations, [{"offload": each} for each in offloads]]

    def fastest(self, layout: Layout, sequence: bool) -> Candidate:
        """Return the settings that spend no time on saving memory."""
        return Candidate(layout, sequence=sequence, **_merged([ladder[0] for ladder in self._savings(layout)]))

    def one_step_leaner(self, candidate: Candidate) -> Iterator[Candidate]:
        """Yield the candidate with each way of saving memory taken one step further. None of them is faster."""
        for ladder in self._savings(candidate.layout):
            for settings, leaner in itertools.pairwise(ladder):
                if all(getattr(candidate, key) == value for key, value in settings.items()):
                    yield candidate._replace(**leaner)

    def all_settings(self, layout: Layout) -> Iterator[Candidate]:
        """Yield every combination of settings for this layout, with micro-batches of one sample."""
        for sequence, *settings in itertools.product(self.sequence_settings(layout), *self._savings(layout)):
            yield Candidate(layout, sequence=sequence, **_merged(settings))

    def leanest(self, layout: Layout) -> Iterator[Candidate]:
        """Yield the settings among which the leanest is.

        All ZeRO stages are among them, since the buffers of a higher one can outweigh what it saves a small model.
        """
        stages, *others = self._savings(layout)
        sequence = self.sequence_settings(layout)[-1]
        for stage in reversed(stages):
            yield Candidate(layout, sequence=sequence, **_merged([stage, *(ladder[-1] for ladder in others)]))


def _merged(settings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: value for each in settings for key, value in each.items()}


def _sizes(totals: set[int], largest: int, always: int = 1) -> list[int]:
    """Return the sizes up to `largest` that are at most `always`, are powers of two, or divide a total."""
    sizes = range(1, largest + 1)
    return [
        size for size in sizes if size <= always or size.bit_count() == 1 or any(total % size == 0 for total in totals)
    ]
