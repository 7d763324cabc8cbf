"""From the arguments of `compare` to its result."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from packtrain.errors import InputError
from packtrain.model.files import model_config
from packtrain.recipe.model import Model
from packtrain.runs.folder import RunFolder
from packtrain.sdk.run import Run
from packtrain.storage.location import Location
from packtrain.tools.compare import comparison
from packtrain.tools.compare.measured import measure_log, measure_run
from packtrain.tools.compare.parting import parting
from packtrain.tools.gpu_names import one_gpu
from packtrain_models.families.presets import PRESETS


def short_names(locations: Sequence[Location]) -> list[str]:
    """Return the shortest ends of the paths that tell them apart."""
    parts = [location.path.split("/") for location in locations]
    for depth in range(1, max(map(len, parts)) + 1):
        names = ["/".join(each[-depth:]) for each in parts]
        if len(set(names)) == len(locations):
            return names
    return [f"{location.name} ({number})" for number, location in enumerate(locations, 1)]


def compare(
    targets: Sequence[str], model: str | None, gpu: str | None, devices: Sequence[int], seq_len: Sequence[int]
) -> dict[str, Any]:
    if len(targets) < 2:
        raise InputError("compare needs two or more run folders or logs; for one run, use `packtrain report`")
    locations = [Location.of(target) for target in targets]
    locations = [
        Location(location.path.rpartition("/")[0], location.query) if location.name == "metrics.jsonl" else location
        for location in locations
    ]
    for location in locations:
        if not location.is_dir() and location.size() is None:
            raise InputError(f"{location} does not exist; give a run folder or a log file")
    logs = [number for number, location in enumerate(locations) if not location.is_dir()]

    def for_each_log(flag: str, values: Sequence[int]) -> dict[int, int]:
        if len(values) not in (0, 1, len(logs)):
            raise InputError(
                f"{flag} is given {len(values)} times for {len(logs)} logs; give it once, or once for each"
            )
        return dict(zip(logs, list(values) * len(logs), strict=False))

    counts = for_each_log("--devices", devices)
    lengths = for_each_log("--seq-len", seq_len)
    card = gpu and one_gpu(gpu)
    is_preset = model and (model in PRESETS or ("/" not in model and not os.path.isdir(model)))
    config = model_config(Model(preset=model) if is_preset else Model(source=model)) if model else None
    runs = [
        measure_log(name, location, counts.get(number), lengths.get(number))
        if number in logs
        else measure_run(name, RunFolder(Location.of(Run(str(location)).dir)))
        for number, (name, location) in enumerate(zip(short_names(locations), locations, strict=True))
    ]
    result = comparison.compare(runs, config, card or None)
    folders = [(run, RunFolder(location)) for run, location in zip(runs, locations, strict=True) if not run.from_log]
    (first, folder), *others = folders or [(runs[0], RunFolder(locations[0]))]
    result["partings"] = []
    for run, other in others:
        if all(each.settings.get("train.exact") for each in (first, run)) and (found := parting(folder, other)):
            result["partings"].append({"runs": [first.name, run.name], **found})
    return result
