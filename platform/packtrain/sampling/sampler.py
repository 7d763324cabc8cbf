"""An engine that follows a run's weights."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from packtrain.checkpoint.export import MergedWeights, ReadBox
from packtrain.errors import InputError
from packtrain.model.exported import reader_of
from packtrain.recipe.inputs import INITIAL_ADAPTER, INITIAL_WEIGHTS
from packtrain.sampling.engine import Engine, LoraPair, SampledModel
from packtrain.sampling.jobs import Answer, Job
from packtrain_models.adapters import (
    adapted_projections,
    is_expert_stack,
    is_transposed,
    pair_names,
    vocabulary_modules,
)
from packtrain_models.boxes import Box
from packtrain_models.config import ModelConfig
from packtrain_models.parameters import new_rows_name


def engine_for(model: SampledModel, device: str) -> str:
    """Resolve `sampler.engine` on this machine. `auto` takes vLLM if the recipe points to it, or a GPU node has it."""
    settings = model.settings
    if settings.engine != "auto":
        return settings.engine
    return "vllm" if settings.python or (device != "cpu" and importlib.util.find_spec("vllm")) else "transformers"


class ModelSampler:
    """Holds one copy of the model. It reads what trains from the ranks, and what is frozen from the node's files.

    `inputs` has the folders of the initial weights and adapter, by their recipe keys.
    """

    def __init__(self, model: SampledModel, inputs: Mapping[str, Path], engine: str, device: str) -> None:
        self._model = model
        config = model.config
        folders = inputs.get(INITIAL_WEIGHTS), inputs.get(INITIAL_ADAPTER)
        self._initial = functools.cache(lambda: reader_of(config, model.seed, *folders))
        linear = _adapted_linear_layers(config)
        self._engine = _start(engine, model, device, linear, has_only_those=not _changing(model, linear))
        self._has_its_frozen_weights = False
        self._is_whole = False

    @property
    def engine(self) -> str:
        return self._engine.name

    def load(self, trained: ReadBox) -> None:
        """Take the weights that `trained` reads. If that raises, nothing is generated until a later load completes."""
        self._is_whole = False
        engine = self._engine
        weights = MergedWeights(self._model.config, trained, lambda name, box: self._initial()(name, box))

        def read(name: str, box: Box) -> Tensor:
            is_apart = name.removesuffix(".weight") in engine.keeps_apart
            return (weights.unmerged if is_apart else weights.merged)(name, box)

        changed = _changing(self._model, engine.keeps_apart) if self._has_its_frozen_weights else self._model.tensors
        if changed:
            engine.load_weights(read, changed)
        self._has_its_frozen_weights = True
        if engine.keeps_apart:
            engine.load_adapter({module: _pair_of(weights, module) for module in engine.keeps_apart})
        self._is_whole = True

    def generate(self, jobs: Sequence[Job]) -> list[list[Answer]]:
        if not self._is_whole:
            raise RuntimeError("the sampler's last update of its weights did not complete")
        return self._engine.generate(jobs)

    def sleep(self) -> None:
        self._engine.sleep()

    def close(self) -> None:
        self._engine.close()


def _start(name: str, model: SampledModel, device: str, linear: Collection[str], has_only_those: bool) -> Engine:
    if name == "vllm":
        from packtrain.sampling.vllm_engine import VllmEngine

        # vLLM reloads a model whole, so an adapter of its own saves nothing if any other tensor changes.
        return VllmEngine(model, device, linear if has_only_those else ())
    if model.settings.tensor > 1 and device != "cpu":
        raise InputError(
            f"sampler.tensor is {model.settings.tensor}, but Transformers' engine keeps the model on one GPU; install "
            "vLLM or name its environment in sampler.python, or set sampler.tensor=1"
        )
    from packtrain.sampling.transformers_engine import TransformersEngine

    return TransformersEngine(model, device, linear)


def _adapted_linear_layers(config: ModelConfig) -> list[str]:
    """Return the ordinary linear layers that have LoRA. Left unmerged, a small update survives 16-bit weights."""
    modules = (each for each in adapted_projections(config) if each not in vocabulary_modules(config))
    return [each for each in modules if not is_expert_stack(config, each) and not is_transposed(config, each)]


def _changing(model: SampledModel, apart: Collection[str]) -> list[str]:
    """Return the model's tensors that training changes, directly or through what is merged into them."""
    config = model.config
    merged = set(adapted_projections(config)) - set(apart)

    def changes(name: str) -> bool:
        stored = config.output if name == config.architecture.output else name
        has_new_rows = new_rows_name(stored) in config.parameters
        return not config.parameters[stored].is_frozen or has_new_rows or name.removesuffix(".weight") in merged

    return list(filter(changes, model.tensors))


def _pair_of(weights: MergedWeights, module: str) -> LoraPair:
    down, up = (torch.from_numpy(weights.read(name)) for name in pair_names(weights.config, module))
    return LoraPair(down, up * weights.config.scale_of(module))
