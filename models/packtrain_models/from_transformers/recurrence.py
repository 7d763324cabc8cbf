"""Keeping packed documents separate inside Transformers' recurrent layers, such as Qwen3.5's and Nemotron-H's.

Only a layer's convolution and its scan mix tokens. Transformers calls both through functions of the model's module, so
Packtrain replaces those functions while the layer runs, and all else in it sees the whole micro-batch at once. With
flash-linear-attention each is one call, which is given the documents' boundaries. Without it, Transformers' own torch
code runs on one document at a time.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packtrain_models.devices.fast_paths import FastPath
from packtrain_models.from_transformers.documents import Documents

# Mamba's single kernel for a whole layer. Transformers goes on to the separate functions where it returns None.
_WHOLE_LAYER = "mamba2_split_conv1d_scan_combined"


@functools.cache
def fla() -> Any:
    """Return the kernels of flash-linear-attention that are used here."""
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda
    from fla.ops.simple_gla import chunk_simple_gla

    return SimpleNamespace(
        convolve=causal_conv1d, delta_rule=chunk_gated_delta_rule, kda=chunk_kda, gla=chunk_simple_gla
    )


def _convolve(kernels: Any, bounds: dict[str, Tensor], hidden_states: Tensor, weight: Tensor, **given: Any) -> Tensor:
    """Run the causal convolution within each document. `hidden_states` is [1, channels, tokens]."""
    options = {key: given[key] for key in ("bias", "activation")}
    return kernels.convolve(hidden_states.mT, weight, **options, **bounds)[0].mT


def _delta_rule(
    kernel: str, kernels: Any, bounds: dict[str, Tensor], query: Tensor, key: Tensor, value: Tensor, **given: Any
) -> Any:
    options = {name: given[name] for name in ("g", "beta", "use_qk_l2norm_in_kernel")}
    return getattr(kernels, kernel)(query, key, value, **options, **bounds)


def _mamba_2(kernels: Any, bounds: dict[str, Tensor], hidden_states: Tensor, dt: Tensor, **given: Any) -> Tensor:
    """Run Mamba-2's scan as linear attention with one decay for each head and token (Dao and Gu, 2024).

    Its queries are C, its keys B, and its values the inputs times the time step.
    """
    x = hidden_states  # [1, tokens, heads, head_dim]
    dt = dt.float() if given["dt_bias"] is None else dt.float() + given["dt_bias"]
    dt = (F.softplus(dt) if given["dt_softplus"] else dt).clamp(*given["dt_limit"])
    queries, keys = (given[name].repeat_interleave(x.shape[2] // given[name].shape[2], 2) for name in "CB")
    out = kernels.gla(queries, keys, (x * dt[..., None]).to(x.dtype), g=given["A"] * dt, scale=1.0, **bounds)[0]
    return out if given["D"] is None else out.addcmul(x, given["D"][:, None].to(x.dtype))


class _Mixing(NamedTuple):
    """One of Transformers' functions that mix tokens."""

    fast: Callable[..., Any]  # it takes the kernels, the boundaries, and the function's arguments by name
    has_tokens_last: bool = False  # in its first argument and its result; otherwise they are [1, tokens, ...]


_MIXING = {
    "causal_conv1d_fn": _Mixing(_convolve, has_tokens_last=True),
    "torch_chunk_gated_delta_rule": _Mixing(functools.partial(_delta_rule, "delta_rule")),
    "chunk_kimi_delta_attention": _Mixing(functools.partial(_delta_rule, "kda")),
    "mamba2_chunk_scan": _Mixing(_mamba_2),
}


def _source_of(module: nn.Module) -> Any:
    """Return the Python module whose functions this layer's forward pass calls."""
    return sys.modules.get(type(module).forward.__module__)


def _torch_code_of(function: Any) -> Callable[..., Any]:
    """Return Transformers' own code, without the wrappers that would call any installed package's kernel untried."""
    if isinstance(function, nn.Module):  # the `kernels` package, where it is installed, puts each function in one
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function.forward)
    return inspect.unwrap(function)


def may_be_recurrent(module: nn.Module) -> bool:
    """Whether the module has a convolution, and comes from a file with any of the functions that can be replaced."""
    has_a_convolution = any(isinstance(child, nn.Conv1d) for child in module.children())
    return has_a_convolution and any(hasattr(_source_of(module), name) for name in _MIXING)


class PerDocumentRecurrence:
    """Wraps a recurrent layer's forward pass, so that no state passes from one document to the next.

    If `is_packed` is false, the layer is given one document at a time anyway.
    """

    def __init__(self, module: nn.Module, documents: Documents, is_packed: bool) -> None:
        self._source = _source_of(module)
        self._documents = documents
        self._is_packed = is_packed
        self._functions: dict[str, Any] = {
            name: functools.partial(self._mix, mixing, _torch_code_of(getattr(self._source, name)))
            for name, mixing in _MIXING.items()
            if hasattr(self._source, name)
        }
        if hasattr(self._source, _WHOLE_LAYER):
            self._functions[_WHOLE_LAYER] = lambda *_, **__: None

    def __call__(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with mock.patch.multiple(self._source, **self._functions):
            return forward(*arguments, **options)

    def _mix(self, mixing: _Mixing, plain: Callable[..., Any], x: Tensor, *arguments: Any, **options: Any) -> Any:
        documents = self._documents
        if FastPath.FLA in documents.execution.fast_paths:
            given = inspect.signature(plain).bind(x, *arguments, **options)
            given.apply_defaults()
            bounds = {"cu_seqlens": documents.batch.bounds, "cu_seqlens_cpu": _on_the_host(documents.batch.lengths)}
            kernels = documents.execution.recurrent_kernels or fla()
            return mixing.fast(kernels, bounds if self._is_packed else {}, **given.arguments)
        if not self._is_packed:
            return plain(x, *arguments, **options)
        if mixing.has_tokens_last:
            return torch.cat(
                [plain(document, *arguments, **options) for document in x.split(documents.batch.lengths, -1)], -1
            )
        return documents.one_at_a_time(plain, x, *arguments, **options)


@functools.lru_cache(maxsize=4)
def _on_the_host(lengths: tuple[int, ...]) -> Tensor:
    """Return the documents' boundaries as a tensor on the host, which is the same object for the same lengths.

    The library caches what it has worked out from such a tensor, so all layers must pass the same one.
    """
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu")
