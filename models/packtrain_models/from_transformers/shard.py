"""A Transformers model as one rank's model: its layers, around Packtrain's parameters, attention and loss."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from packtrain_models.batch import TokenBatch
from packtrain_models.config import ModelConfig
from packtrain_models.devices.fast_paths import FastPath
from packtrain_models.errors import ModelError
from packtrain_models.from_transformers import attention, experts, lockstep, norms, passes, recurrence
from packtrain_models.from_transformers.architecture import ForwardStrategy, TransformersModel
from packtrain_models.from_transformers.documents import Documents
from packtrain_models.from_transformers.initial import initialised_in_full
from packtrain_models.from_transformers.modules import (
    Embedding,
    Linear,
    OutputLayerExit,
    ParameterHolder,
    ReachedTheOutputLayer,
    set_plain_attribute,
)
from packtrain_models.from_transformers.skeleton import Skeleton, experts_options
from packtrain_models.layers.execution import Execution, sharding_of
from packtrain_models.layers.experts import Experts
from packtrain_models.layers.image_rows import with_image_rows
from packtrain_models.layers.model import ModelShard, StagePart
from packtrain_models.layers.output_layer import OutputLayer
from packtrain_models.layers.vocabulary import VocabEmbedding

_CHEAP_TO_RECOMPUTE = re.compile(r"Norm|Activation|GELU|IELU")  # in the names of classes
_EXACT_IN_FP32 = 1 << 24


def shard_builder(config: ModelConfig) -> Callable[[Execution, StagePart], TransformersShard]:
    """Return the function that makes a rank's shard. It can be called once."""
    model = config.architecture
    assert isinstance(model, TransformersModel)
    return functools.partial(TransformersShard, _skeleton_to_train(model.registered()), model.strategy, config)


def _skeleton_to_train(model: TransformersModel) -> Skeleton:
    """Build the model without weights, but with values in the buffers that no checkpoint holds, such as RoPE's."""
    options = {"attn_implementation": attention.NAME} if model.strategy.is_packed else {}
    options |= {"experts_implementation": experts.NAME} if model.routers else experts_options(model.table)
    skeleton = Skeleton(json.loads(model.written), **options)
    skeleton.find_half_precision_buffers(json.loads(model.written))
    derived = skeleton.derived_buffers
    skeleton.buffers |= initialised_in_full(skeleton, derived, seed=0) if derived else {}
    return skeleton


class TransformersShard(ModelShard):
    """Runs a Transformers model on one rank, with Packtrain's parameters, attention and output layer in it."""

    def __init__(
        self, skeleton: Skeleton, strategy: ForwardStrategy, config: ModelConfig, execution: Execution, stage: StagePart
    ) -> None:
        super().__init__(config, execution, stage)
        self.documents = Documents(execution)
        self._is_packed = strategy.is_packed
        self._blocks = [skeleton.blocks[number] for number in stage.layers]
        self._left_out = {number for number, block in enumerate(skeleton.blocks) if block not in self._blocks}
        if strategy.per_document_modules or not any(layer.attention for layer in config.architecture.layers):
            self.most_tokens_to_measure = 256
        elif strategy.recurrent and FastPath.FLA not in execution.fast_paths:
            self.most_tokens_to_measure = 4096
        self._buffers_in_use: dict[str, Tensor] = {}
        self.model = skeleton.model.train()
        if execution.kernels.fused:
            for module in filter(norms.is_a_plain_norm, list(self.model.modules())):
                _wrap(module, norms.FusedNorm(module, execution.kernels))
        embedding = self._replace_the_parameters(skeleton)
        for router in (router for router in config.routers if router.layer not in self._left_out):
            module = skeleton.modules[router.name]
            module._parameters.clear()
            module.routed = experts.RoutedExperts(config, execution, router, skeleton, strategy.scores)
        self.output = OutputLayer(None, config, execution, embedding, skeleton.head_bias)
        set_plain_attribute(self.model, skeleton.head, OutputLayerExit(execution.dtype))
        self._place_the_buffers(skeleton)
        self._wrap_the_passes(strategy)
        if self._left_out:
            self._bypass_blocks([skeleton.blocks[number] for number in self._left_out])
        if not strategy.is_packed:
            self._prepare_for_lockstep()

    def _bypass_blocks(self, blocks: Sequence[nn.Module]) -> None:
        """Make these blocks return their input, in the form of the other blocks' results, for the memory estimate."""
        extra_result_counts: list[int | None] = []

        def run(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            result = forward(*arguments, **options)
            extra_result_counts.append(len(result) - 1 if isinstance(result, tuple) else None)
            return result

        def return_input(x: Tensor, *_: Any, **__: Any) -> Any:
            return x if extra_result_counts[-1] is None else (x, *[None] * extra_result_counts[-1])

        for block in self._blocks:
            _wrap(block, run)
        for block in blocks:
            block._modules.update(dict.fromkeys(block._modules))
            block._parameters.clear()
            block.forward = return_input

    def _replace_the_parameters(self, skeleton: Skeleton) -> VocabEmbedding:
        """Swap Transformers' linear layers, embeddings and other parameters for Packtrain's. Return the embedding."""
        config = self.config
        execution = self.execution
        replacements: dict[nn.Module, nn.Module] = {
            skeleton.modules[name]: Linear(config, execution, name, skeleton.modules[name])
            for name in skeleton.linear_layers
            if skeleton.block_of(name) not in self._left_out
        }
        for parent in skeleton.modules.values():
            parent._modules.update(
                {key: replacements[child] for key, child in parent._modules.items() if child in replacements}
            )
        for name, aliases in skeleton.aliases.items():
            if skeleton.block_of(name) in self._left_out:
                continue
            places = [alias.rpartition(".") for alias in aliases if alias.rpartition(".")[0] != skeleton.head]
            owners = [(self.model.get_submodule(owner), key) for owner, _, key in places]
            if name == skeleton.head_bias:
                for owner, key in owners:
                    owner._parameters[key] = None
            elif not owners or isinstance(owners[0][0], Linear) or config.parameters[name].is_by_expert:
                continue
            elif all(isinstance(owner, nn.Embedding) and key == "weight" for owner, key in owners):
                lookup = VocabEmbedding(config, execution, name, owners[0][0].padding_idx)
                for owner in dict(owners):
                    del owner.weight
                    owner.__class__ = Embedding.beneath(type(owner))
                    owner.lookup = lookup
            else:
                parameter = ParameterHolder(functools.partial(execution.parameter, config, name)).parameter
                for owner, key in owners:
                    owner._parameters[key] = parameter
        return skeleton.modules[skeleton.embedding].lookup

    def _place_the_buffers(self, skeleton: Skeleton) -> None:
        """Set the buffers as plain attributes, since DeepSpeed would round every buffer to the training precision."""
        for name, buffer in skeleton.buffers.items():
            dtype = self.execution.dtype if name in skeleton.half_precision_buffers else buffer.dtype
            if name in skeleton.stored_buffers:
                self.stored_buffers[name] = saved = torch.zeros(buffer.shape, dtype=torch.float32)
                self._buffers_in_use[name] = in_use = saved.to(dtype)
            else:
                in_use = torch.empty(buffer.shape, dtype=dtype).copy_(buffer)
            set_plain_attribute(self.model, name, in_use)

    def take_buffers(self) -> None:
        for name, in_use in self._buffers_in_use.items():
            saved = self.stored_buffers[name]
            if not in_use.is_floating_point() and saved.abs().max() >= _EXACT_IN_FP32:
                raise ModelError(f"{name} has whole numbers too large for a checkpoint's fp32; use another model")
            in_use.copy_(saved)

    def _wrap_the_passes(self, strategy: ForwardStrategy) -> None:
        """Wrap the modules' `forward` for packed documents, recomputation and offloading.

        The wrappers run inside each module's call, so that ZeRO-3 sees one call of it whatever the documents.
        """
        recompute = self.execution.recompute
        for module in self.model.modules():
            vars(module)["packed_documents"] = self.documents
            if type(module).__name__ in strategy.recurrent:
                _wrap(module, recurrence.PerDocumentRecurrence(module, self.documents, strategy.is_packed))
            if type(module).__name__ in strategy.per_document_modules:
                _wrap(module, self.documents.one_at_a_time)
        routed = (self.model.get_submodule(router.name) for router in self.config.routers)
        within_experts = {
            submodule for module in routed for submodule in module.modules()
        }  # these are recomputed anyway
        for block in dict.fromkeys(self._blocks):
            inner = list(block.modules())
            for module in inner[1:] if recompute == "selective" else ():
                if _CHEAP_TO_RECOMPUTE.search(type(module).__name__) and module not in within_experts:
                    _wrap(module, passes.recomputed)
            if recompute == "full":
                _wrap(block, passes.recomputed)
                if self.execution.offloader:
                    _wrap(block, functools.partial(passes.offloading, self.execution.offloader, block))
            elif any(len(spec.shape) > 1 for spec in self._specs_left_to_autograd(block)):
                _wrap(block, passes.keeping_no_weights)
            if any(isinstance(module, nn.ModuleList | nn.ModuleDict) for module in inner[1:]):
                _wrap(block, functools.partial(passes.using_all, list(block.parameters())))

    def _prepare_for_lockstep(self) -> None:
        """Also register the parameters outside the blocks on this module, so that ZeRO-3 gathers them for the pass."""
        within = {module for block in self._blocks for module in block.modules()}
        others = [module for module in self.model.modules() if module not in within]
        for number, parameter in enumerate(p for module in others for p in module.parameters(recurse=False)):
            self.register_parameter(f"outside_{number}", parameter)
        lockstep.prepare(self._blocks, others)

    def _specs_left_to_autograd(self, block: nn.Module) -> list[Any]:
        """Return the specs of the block's tensors that autograd handles, as they are in none of Packtrain's layers."""
        in_packtrain_layers = {
            parameter
            for module in block.modules()
            if isinstance(module, Linear | Experts)
            for parameter in module.parameters()
        }
        return [sharding_of(parameter).spec for parameter in block.parameters() if parameter not in in_packtrain_layers]

    def layer_modules(self) -> Sequence[nn.Module]:
        return self._blocks

    def blocks_used_whole(self) -> Sequence[nn.Module]:
        """Return all blocks, since a module may read its children's weights directly, or call them per document."""
        return self._blocks

    def timed_layers(self) -> Mapping[nn.Module, int]:
        return {module.product: module.product.weight_size for module in self.modules() if isinstance(module, Linear)}

    def hidden_states(self, batch: TokenBatch, x: Tensor | None = None) -> Tensor:
        """Return [tokens, hidden] after the model's own final norm."""
        (self.documents.current,) = self.begin_pass(batch)
        if (features := self.image_features(batch)) is not None:
            return self._run_with_images(batch, features)
        if self._is_packed:
            return self._run(input_ids=batch.tokens[None], position_ids=batch.positions[None])
        documents = batch.tokens.split(batch.lengths)
        return torch.cat(lockstep.in_lockstep([functools.partial(self._run, input_ids=x[None]) for x in documents]))

    def _run_with_images(self, batch: TokenBatch, features: Tensor) -> Tensor:
        """Run the packed pass with the images' features, as Transformers' whole model calls its text model."""
        assert batch.images is not None
        _, _, rows, grid, _ = batch.images
        inputs: dict[str, Any] = {"position_ids": batch.positions[None] if grid is None else grid.T[:, None]}
        if len(features) > 1:
            deep = features[1:].index_select(1, rows[rows >= 0])
            inputs |= {"visual_pos_masks": rows[None] >= 0, "deepstack_visual_embeds": list(deep)}

        def replace_rows(_: nn.Module, __: Any, x: Tensor) -> Tensor:
            return with_image_rows(x[0], features[0], batch, self.execution.tensor_group)[None]

        with self.model.get_input_embeddings().register_forward_hook(replace_rows):
            return self._run(input_ids=batch.tokens[None], **inputs)

    def _run(self, **inputs: Any) -> Tensor:
        try:
            self.model.forward(**inputs, use_cache=False)
        except ReachedTheOutputLayer as reached:
            return reached.hidden.flatten(0, -2).to(self.execution.dtype)
        raise ModelError("its forward pass does not call its output layer")


def _wrap(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    module.forward = functools.partial(wrapper, module.forward)
