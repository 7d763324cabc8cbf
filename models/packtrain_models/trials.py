"""Trying each fast path beside the plain implementation, on random values in the shapes of one model.

A *workload* computes some results and their gradients with a given set of fast paths, in a given precision. Its values
depend on the seed alone, so the plain implementation can repeat it in fp32.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from packtrain_models.architecture import AttentionShape
from packtrain_models.batch import TokenBatch
from packtrain_models.batch_builder import build_batch
from packtrain_models.batch_forest import share_prefixes
from packtrain_models.config import ModelConfig
from packtrain_models.devices.agreement import disagreement
from packtrain_models.devices.backend import backend_of
from packtrain_models.devices.fast_paths import ANY_FLASH, PLAIN, FastPath, FastPaths
from packtrain_models.devices.grouped import TokenCopies, TokenRows
from packtrain_models.devices.segments import Scores, attend_by_part_kernel
from packtrain_models.devices.sizes import CUDA
from packtrain_models.layers.ancestors import part_kernel
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.passes import TilePass
from packtrain_models.registry import builder_for

_PACKED = (131, 1, 300, 77)  # the documents' lengths: uneven, and longer than a kernel's blocks
_WHOLE_SAMPLES = (512, 512)
_WINDOW = 100  # a model's own window would hide nothing of such short documents
_ROWS_OF_THE_EXPERTS = (131, 0, 1, 300)


class TrialConditions(NamedTuple):
    """The device, the precisions and the fast paths with which a workload runs."""

    device: torch.device
    dtype: torch.dtype  # the type that the random values are rounded to
    computes_in: torch.dtype
    fast_paths: FastPaths

    def random(self, *shape: int, spread: float = 1.0, mean: float = 0.0) -> Tensor:
        """Return normally distributed values that `dtype` holds exactly, in the type `computes_in`."""
        return (torch.randn(shape, device=self.device) * spread + mean).to(self.dtype).to(self.computes_in)

    def batch(self, lengths: Sequence[int]) -> TokenBatch:
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        return build_batch(positions, positions, positions).to(self.device)

    def forest(self, lengths: Sequence[int]) -> TokenBatch:
        """Return a forest with branches of these lengths, all of which leave the first document at its middle."""
        trunk = torch.zeros(lengths[0] // 2, dtype=torch.int64)
        documents = [torch.cat((trunk, torch.full((length,), number))) for number, length in enumerate(lengths)]
        documents[0] = documents[0][: lengths[0]]
        tokens = torch.cat(documents)[None]
        positions = torch.cat([torch.arange(len(document)) for document in documents])[None]
        return share_prefixes(build_batch(tokens, tokens, positions), 0).to(self.device)


Workload = Callable[[TrialConditions], Sequence[Tensor]]


def workloads(config: ModelConfig) -> dict[FastPath, list[Workload]]:
    """Return the workloads of each fast path that this model has any use for."""
    found: dict[FastPath, list[Workload]] = {}
    for path, workload in itertools.chain(
        _attention_workloads(config), _expert_workloads(config), _recurrent_workloads(config)
    ):
        found.setdefault(path, []).append(workload)
    return found


def problem_with(
    path: FastPath, workload: Workload, device: torch.device, dtype: torch.dtype, must_repeat: bool = False
) -> str | None:
    """Return what is wrong with the fast path's results, if anything is. Whatever it raises is passed on.

    With `must_repeat`, as in exact mode, it must also give the same bits a second time.
    """

    def results(computes_in: torch.dtype, fast_paths: FastPaths) -> Sequence[Tensor]:
        backend_of(device).use(fast_paths)
        torch.manual_seed(0)
        return workload(TrialConditions(device, dtype, computes_in, fast_paths))

    plain = results(torch.float32, PLAIN)
    fast = results(dtype, frozenset({path}))
    if problem := disagreement(fast, plain, dtype):
        return problem
    if must_repeat and not all(map(torch.equal, fast, results(dtype, frozenset({path})))):
        return "it gives other bits for the same input, which train.exact cannot allow"
    return None


def _attention_workloads(config: ModelConfig) -> Iterator[tuple[FastPath, Workload]]:
    for shape in config.architecture.attention_shapes:
        in_parts = functools.partial(_attend_in_parts, shape)
        if shape.cap:
            yield FastPath.FLEX, in_parts
        elif CUDA.flash_takes(shape.head_dim):
            yield from itertools.product(ANY_FLASH, (functools.partial(_attend, shape, _PACKED), in_parts))
            if not shape.has_sinks and shape.head_dim <= CUDA.widest_cudnn_head:
                yield FastPath.CUDNN, functools.partial(_attend, shape._replace(window=None), _WHOLE_SAMPLES)


def _attention_inputs(shape: AttentionShape, tokens: int, conditions: TrialConditions) -> list[Tensor]:
    heads = shape.heads, shape.kv_heads, shape.kv_heads
    return [conditions.random(tokens, count, shape.head_dim).requires_grad_() for count in heads]


def _attend(shape: AttentionShape, lengths: Sequence[int], conditions: TrialConditions) -> list[Tensor]:
    q, k, v = _attention_inputs(shape, sum(lengths), conditions)
    out = backend_of(q).attend(
        q, k, v, conditions.batch(lengths).segments, shape.window and _WINDOW, None, conditions.fast_paths
    )
    return [out, *torch.autograd.grad(out, (q, k, v), conditions.random(*out.shape))]


def _attend_in_parts(shape: AttentionShape, conditions: TrialConditions) -> list[Tensor]:
    """Run attention through a `PartKernel`, as is done in a forest, with sinks or a cap, and on long samples."""
    q, k, v = _attention_inputs(shape, sum(_PACKED), conditions)
    # A cap of 1 bends these scores, as a model's own cap bends its larger ones.
    scores = Scores(shape.head_dim**-0.5, shape.window and _WINDOW, shape.cap and 1.0)
    kernel = part_kernel(q, scores, conditions.fast_paths)
    sinks = conditions.random(shape.heads) if shape.has_sinks else None
    out = attend_by_part_kernel(q, k, v, conditions.batch(_PACKED).segments, scores, kernel, sinks)
    results = [out, *torch.autograd.grad(out, (q, k, v), grad := conditions.random(*out.shape))]
    out = attend_by_part_kernel(q, k, v, conditions.forest(_PACKED).segments, scores, kernel, sinks)
    results += [out, *torch.autograd.grad(out, (q, k, v), grad)]
    with torch.no_grad():  # some queries, and the keys of an earlier tile, all of which they see
        some = _PACKED[0]
        far = kernel.forward(q[:some], k, v, None, scores)
        return [*results, *far, *kernel.backward(grad[:some], *far, q[:some], k, v, None, scores)]


def _expert_workloads(config: ModelConfig) -> Iterator[tuple[FastPath, Workload]]:
    """Yield a workload for each shape among the experts' matrices, any LoRA on those, and any biases."""
    shapes = {(*spec.shape, 1)[1:3] for spec in config.parameters.values() if spec.is_by_expert}
    for path, shape in itertools.product((FastPath.TORCH_GROUPED, FastPath.TRITON_GROUPED), sorted(shapes)):
        yield path, functools.partial(_grouped_products, shape[0], shape[1])


def _grouped_products(outputs: int, inputs: int, conditions: TrialConditions) -> list[Tensor]:
    counts = torch.tensor(_ROWS_OF_THE_EXPERTS, device=conditions.device)
    rows = sum(_ROWS_OF_THE_EXPERTS)
    tokens = torch.randperm(rows, device=conditions.device)
    x, grad, matrices = (
        conditions.random(rows, inputs),
        conditions.random(rows, outputs),
        conditions.random(len(counts), outputs, inputs),
    )
    weight_gradients = torch.full(matrices.shape, torch.nan, device=conditions.device)
    results = []
    for span in backend_of(x).expert_rows(
        TokenCopies.of(tokens, torch.ones_like(tokens)), counts.cumsum(0).int(), conditions.fast_paths
    ):
        span_tokens = tokens[span.rows]
        results += [span.multiply(TokenRows(x, span_tokens), matrices[span.part].mT)]
        results += [span.multiply(grad[span.rows], matrices[span.part])]
        span.add_outer_(weight_gradients[span.part], grad[span.rows], TokenRows(x, span_tokens), 1.0, overwrite=True)
        span.add_outer_(weight_gradients[span.part], TokenRows(grad, span_tokens), x[span.rows], 0.5, overwrite=False)
    return [*results, weight_gradients]


def _recurrent_workloads(config: ModelConfig) -> Iterator[tuple[FastPath, Workload]]:
    for kind in config.architecture.recurrent_layers:
        yield FastPath.FLA, functools.partial(_recurrent_layer, config, kind)


def _recurrent_layer(config: ModelConfig, kind: str, conditions: TrialConditions) -> list[Tensor]:
    """Run one whole layer of this class, with random weights."""
    from packtrain_models.from_transformers.documents import Documents
    from packtrain_models.from_transformers.recurrence import PerDocumentRecurrence
    from packtrain_models.from_transformers.skeleton import Skeleton

    builder_for(config.architecture, config)  # which registers a user's own model
    modules = Skeleton(json.loads(config.written)).modules.values()
    layer = (
        next(module for module in modules if type(module).__name__ == kind).to_empty(device=conditions.device).train()
    )
    for buffer in layer.buffers():
        buffer.fill_(1)
    for name, parameter in layer.named_parameters():
        # A slow decay makes the state last for many tokens, so that one which is carried wrongly shows.
        mean = -2.0 if name.endswith(("A_log", "dt_bias")) else float(parameter.ndim == 1)
        parameter.data = conditions.random(*parameter.shape, spread=parameter.shape[-1] ** -0.5, mean=mean)
    documents = Documents(Execution(fast_paths=conditions.fast_paths))
    documents.current = TilePass(conditions.batch(_PACKED))
    x = conditions.random(1, sum(_PACKED), config.hidden_size).requires_grad_()
    out = tree_leaves(PerDocumentRecurrence(layer, documents, is_packed=True)(layer, x))[0]
    grad_x, *weight_gradients = torch.autograd.grad(
        out, (x, *layer.parameters()), conditions.random(*out.shape), materialize_grads=True
    )
    return [out, grad_x, torch.cat([gradient.flatten() for gradient in weight_gradients])]
