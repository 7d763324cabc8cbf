"""Proving that a layout does not change the result: the recipe's layout against one process."""

from __future__ import annotations

import math
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from packtrain.checkpoint.model_folder import ModelFolderContents, write_model
from packtrain.checkpoint.shards import StateReader
from packtrain.checkpoint.store import StoredCheckpoint
from packtrain.cluster.connection import Connection
from packtrain.data.cache.files import cache_root
from packtrain.data.documents.tokenizer import load_codec
from packtrain.data.documents.tokenizer_files import tokenizer_files
from packtrain.data.step_source import step_source_of
from packtrain.driver.training import run_training
from packtrain.layout.exact_layouts import with_exact_tensor
from packtrain.layout.memory import rank_memory
from packtrain.layout.ranks import Layout, most_expert_ranks
from packtrain.metrics.fields import scale_of_the_loss
from packtrain.metrics.log import Log
from packtrain.model.files import tokenizer_folder
from packtrain.model.groups import groups_that_apply
from packtrain.model.trained import trained_config
from packtrain.node.host import free_memory
from packtrain.node.launch import TRAIN
from packtrain.plugins.graders import arbitrary_reward
from packtrain.recipe.recipe import Recipe
from packtrain.runs.folder import RunFolder
from packtrain.runs.stored_steps import StoredSteps
from packtrain.sdk.run import Run
from packtrain.storage.location import Location
from packtrain.text.progress import Task
from packtrain_models.boxes import Box
from packtrain_models.config import ModelConfig
from packtrain_models.registry import family_of, read_config

TOLERANCE = 1e-4  # relative, for the loss, the gradient norm and each tensor's weights
GRADIENT_TOLERANCE = 1e-3  # for each tensor's first moment; a missing reduction changes it by tens of percent
_SMALLEST_GPU = 12 << 30
_SLICE = 1 << 24


def verify(
    recipe: Recipe, log: Log, iterations: int = 3, shrink: bool | None = None, entry: str = TRAIN
) -> dict[str, Any]:
    """Train a few iterations at the recipe's layout and in one process, and compare the results.

    Where phases change the layout, each is verified in turn, up to the first that fails.
    """
    results = []
    for start in (1, *recipe.restarts):
        sections = {name: getattr(recipe.at(start), name) for name in ("parallel", "memory", "model")}
        results.append(
            _verify(recipe.with_layout_of(start).model_copy(update=sections), log, iterations, shrink, entry)
        )
        if not results[-1]["ok"]:
            return results[-1]
    to_the_bit = all(each["to_the_bit"] for each in results)
    largest = {what: max(each["largest"][what] for each in results) for what in results[0]["largest"]}
    layout = " and ".join(dict.fromkeys(each["layout"] for each in results))
    return results[0] | {"layout": layout, "largest": largest, "to_the_bit": to_the_bit}


def _verify(recipe: Recipe, log: Log, iterations: int, shrink: bool | None, entry: str) -> dict[str, Any]:
    config = trained_config(recipe)
    parallel = recipe.parallel
    alone: dict[str, Any] = {"parallel": {"zero": 0}, "memory": {}, "batch.micro_size": 1}
    if shrink is None:
        needed = rank_memory(recipe.override(alone), config, Layout(), 1, "cpu", 4, capability=None).total
        shrink = needed > min(_SMALLEST_GPU, free_memory() // 2)
    if recipe.data.replay:
        iterations = min(iterations, StoredSteps(Location.of(recipe.data.replay)).last) or iterations
    scratch = Location.of(recipe.run.dir or "") / f"verify-{uuid.uuid4().hex[:8]}"
    # Without clipping, one tensor's wrong gradient stays in that tensor. A larger eps keeps Adam from turning
    # rounding noise in a gradient of nearly zero into a whole step.
    common: dict[str, Any] = (_shrunken(recipe, config) if shrink else {}) | {
        "train.iterations": iterations,
        "train.precision": "fp32",
        "data.validation": 0,
        "data.skip": [],
        "evaluation": {},
        "moe.accept_export_without_bias": True,
        "phases": [],
        "run.from": None,
        "optim.clip": 0,
        "optim.warmup": 0,
        "optim.schedule": "constant",
        "optim.eps": max(recipe.optim.eps, 1e-6),
        "batch.global_size": min(recipe.largest_batch, 2 * parallel.replicas[1] * parallel.pipeline + 1),
        "checkpoint": {"every": 1, "keep": iterations, "snapshot_budget": 0},
    }
    if recipe.rollouts:  # a model that earns one reward throughout would have no gradient to compare
        common |= {"rollouts.reward": arbitrary_reward, "rollouts.code_path": None}
        common |= {"sampler": {"engine": "transformers", "shared": True}}
    # An exact run must have the very bits of one rank, unless it has a setting that one rank cannot keep.
    needs_the_bits = recipe.train.exact and parallel.context == 1 and not recipe.memory.offload
    if needs_the_bits:
        leaves = with_exact_tensor(recipe, config).train.exact_tensor
        needs_the_bits = config.architecture.takes_leaves or leaves == 1
    if needs_the_bits:
        alone["batch.micro_size"] = micro_size = 1 if recipe.micro_size == "auto" else recipe.micro_size
        common |= {"train.exact_tensor": leaves, "batch.micro_size": micro_size, "train.digest_every": 1}
    elif recipe.train.exact:
        alone["train.exact_tensor"] = 1
    folders = RunFolder(scratch / "layout"), RunFolder(scratch / "alone")
    try:
        with Connection() as connection, tempfile.TemporaryDirectory() as scratch_model:
            if recipe.objective.teacher:  # each layout scores for itself
                common |= {"data.store": None}
            if shrink:
                common |= _for_a_shrunken_model(
                    recipe.override(common | {"optim.groups": []}), recipe, Path(scratch_model)
                )
            run_training(recipe.override(common | {"run.dir": str(folders[0].location)}), log, connection, entry=entry)
            if recipe.rollouts:  # sampling would turn a rounding error into other rollouts
                alone |= {"data.replay": str(folders[0].location)}
            if Run(str(folders[0].location)).status()["state"] == "finished":
                run_training(recipe.override(common | alone | {"run.dir": str(folders[1].location)}), log, connection)
        if not all(iterations in folder.checkpoints.iterations() for folder in folders):
            raise KeyboardInterrupt  # only a stop ends a run early without an error
        with Task("comparing the checkpoints"):
            return _compare(*folders, needs_the_bits) | {"shrunken": shrink}
    finally:
        scratch.remove()


def _shrunken(recipe: Recipe, config: ModelConfig) -> dict[str, Any]:
    """Return overrides for a small model with the same heads, vocabulary and options, so that it splits alike."""
    written = config.to_hf()
    small = family_of(written, config.implementation).shrunk(written, layers=recipe.parallel.pipeline + 1)
    model = {"config": small, "tokenizer": recipe.model.tokenizer or recipe.model.source}
    model |= recipe.model.how_it_is_built
    model |= {"quantize": config.quantization.name} if config.quantization and recipe.lora else {}
    lora = recipe.lora and recipe.lora.model_dump(exclude={"source"})
    # A model of Transformers' keeps only some of its experts, which may be too few for the recipe's group.
    most = most_expert_ranks(read_config(small, config.implementation)) if recipe.parallel.expert > 1 else 1
    expert = max(size for size in range(1, most + 1) if recipe.parallel.expert % size == 0)
    seq_len = recipe.data.seq_len
    if step_source_of(recipe).is_known_ahead:  # a stored row is never cut
        seq_len = min(seq_len, 256)
    data = {"data.seq_len": seq_len, "data.overlong": "drop" if recipe.overlong == "drop" else "truncate"}
    layout = {} if "parallel.expert" in recipe.open_keys else {"parallel.expert": expert}
    return {"model": model, "lora": lora, **data, **layout}


def _for_a_shrunken_model(small: Recipe, recipe: Recipe, folder: Path) -> dict[str, Any]:
    """Return overrides that fit the recipe to the small model.

    They keep the globs of `optim.groups` that it has tensors for. Its teacher is the same model from another seed.
    """
    config = trained_config(small)
    overrides: dict[str, Any] = {"optim.groups": [group.model_dump() for group in groups_that_apply(recipe, config)]}
    if not recipe.objective.teacher:
        return overrides
    import torch

    from packtrain_models.files.weights import RandomWeights

    codec = load_codec(tokenizer_folder(small.model), small.data.chat_template, cache_root(small.data.cache))
    plain = read_config(config.with_new_tokens(codec.new_ids).to_hf(), config.implementation)
    weights = RandomWeights(plain, recipe.seed + 1)

    def read(name: str, box: Box) -> torch.Tensor:
        weights.read(name, box, values := torch.empty(box.shape))
        return values

    files = tokenizer_files(codec, tokenizer_folder(small.model))
    write_model(ModelFolderContents(plain, read, plain.to_hf(), "fp32", files=files), folder)
    return overrides | {"objective.teacher": str(folder)}


def _compare(tested: RunFolder, reference: RunFolder, needs_the_bits: bool) -> dict[str, Any]:
    largest: dict[str, float] = {}
    differences: list[dict[str, Any]] = []
    for ours, theirs in zip(Run(str(tested.location)).metrics(), Run(str(reference.location)).metrics(), strict=True):
        iteration = ours["iteration"]
        errors = list(_tensor_errors(tested.checkpoints.open(iteration), reference.checkpoints.open(iteration)))
        scales = {"loss": scale_of_the_loss(theirs), "grad_norm": max(theirs["grad_norm"] or 0.0, 1e-30)}
        errors += [(key, key, _relative(ours[key], theirs[key], scale)) for key, scale in scales.items()]
        for name, what, error in errors:
            largest[what] = max(largest.get(what, 0.0), error)
            if error > (GRADIENT_TOLERANCE if what == "gradient" else TOLERANCE):
                differences.append({"iteration": iteration, "name": name, "what": what, "error": error})
        if needs_the_bits and not differences and ours["digest"] != theirs["digest"]:
            error = max(error for *_, error in errors)
            differences.append({"iteration": iteration, "name": "the state", "what": "digest", "error": error})
        if differences:  # from here on everything would differ
            break
    layout = str(Layout.of_record(ours))
    return {
        "ok": not differences,
        "layout": layout,
        "to_the_bit": needs_the_bits,
        "iterations": iteration,
        "largest": largest,
        "differences": differences,
    }


def _relative(value: float | None, reference: float | None, scale: float) -> float:
    return 1.0 if value is None or reference is None else abs(value - reference) / scale


def _tensor_errors(tested: StoredCheckpoint, reference: StoredCheckpoint) -> Iterator[tuple[str, str, float]]:
    """Yield each tensor's relative error, for the gradients and then for the weights.

    They come in the order of the backward pass, so that the first to differ is the one nearest the cause.
    """
    readers = StateReader(tested.state), StateReader(reference.state)
    for what in ("gradient", "weight"):
        squares = {}
        for name, spec in reversed(list(reference.parameters.items())):
            kind = "weight" if what == "weight" else next(iter(spec.slots), "")  # the first moment, as a rule
            if kind not in spec.kinds:
                continue
            whole = Box.whole(spec.shape)
            sums = np.zeros(2)
            for box in whole.run(0, whole.size, _SLICE):
                ours, theirs = (reader.read(name, box, kind) for reader in readers)
                sums += np.square(ours - theirs, dtype=np.float64).sum(), np.square(theirs, dtype=np.float64).sum()
            squares[name] = *sums, whole.size
        # A tensor that is nearly zero throughout, such as a key's bias, is judged against a hundredth of the usual.
        usual = sum(square for _, square, _ in squares.values()) / (sum(size for *_, size in squares.values()) or 1)
        for name, (difference, square, size) in squares.items():
            error = math.sqrt(difference / max(square, 1e-4 * usual * size, 1e-300))
            yield name, what, error if math.isfinite(error) else 1.0
