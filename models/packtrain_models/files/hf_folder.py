"""Hugging Face folders: checking their weights, and writing them a slice at a time. Imports no torch."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from safetensors import SafetensorError

from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.stored.bitsandbytes_files import QUANT_STATE, with_bitsandbytes_joined
from packtrain_models.stored.quantization_config import READABLE_FORMATS, quantization_config
from packtrain_models.stored.small_floats import with_small_floats_joined
from packtrain_models.stored.tensors import (
    FLOAT_TYPES,
    TYPES,
    ExportedTensor,
    ReadableTensor,
    StoredTensor,
    as_bytes,
    tensors_in_file,
    text_name,
)

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ORIGIN = "packtrain.json"  # in an export: what it was made from
PEFT_PREFIX = "base_model.model."


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ModelError(f"{path} is missing; a Hugging Face folder needs it") from None
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON ({error}); repair it or download it again") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold one JSON object")
    return value


def weight_files(folder: Path) -> list[str]:
    """Return the names of the folder's safetensors files."""
    if (folder / "model.safetensors").exists():
        return ["model.safetensors"]
    if (folder / INDEX).exists():
        return sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
    raise ModelError(f"{folder} has no model.safetensors; save the model with save_pretrained (pickles are not read)")


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Return the folder's tensors by their names in the text model, each joined with any quantisation scales."""
    stored: dict[str, StoredTensor] = {}
    states = {}
    for path in (folder / name for name in weight_files(folder)):
        try:
            stored |= (in_file := tensors_in_file(path))
            for name, tensor in in_file.items():
                if QUANT_STATE in name:
                    states[name] = json.loads(
                        np.fromfile(path, np.uint8, tensor.shape[0], offset=tensor.offset).tobytes()
                    )
        except (OSError, ValueError, SafetensorError) as error:
            raise ModelError(f"{path} cannot be read ({error}); download or copy it again") from None
    described = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    block = quantization_config(described).get("weight_block_size") or ()
    decoded = with_small_floats_joined(with_bitsandbytes_joined(stored, states), block)
    return {text_name(name) if "language_model." in name else name: tensor for name, tensor in decoded.items()}


def spelling_of(name: str, stored: Container[str]) -> str | None:
    """Return the name under which this tensor is stored, if it is.

    Transformers also accepts a name with one `model.` more or less at its start.
    """
    return next(
        (spelling for spelling in (name, name.removeprefix("model."), f"model.{name}") if spelling in stored), None
    )


def locate_tensors(config: ModelConfig, folder: Path) -> dict[str, ReadableTensor]:
    """Find each of the model's tensors in the folder, and raise `ModelError` if the weights do not fit the config."""
    stored = config.architecture.in_memory(stored_tensors(folder))
    tables = config.embedding, config.architecture.output  # either stands in for the other
    located = {}
    used = set()
    for name, spec in config.parameters.items():
        candidates = (name, *tables) if name in tables else (name,)
        found = next(filter(None, (spelling_of(spelling, stored) for spelling in candidates)), None)
        if found is None and (name not in config.base_parameters or spec.buffer):
            continue
        if found is None:
            raise ModelError(f"{folder} has no tensor {name}; the config does not describe these weights")
        tensor = stored[found]
        for part in tensor.parts:
            if part.dtype not in FLOAT_TYPES and not part.encoding and not spec.buffer:
                raise ModelError(
                    f"{name} is stored as {part.dtype} in {part.path}; use {READABLE_FORMATS} with their scales"
                )
        if tensor.shape != (shape := config.initial_shape(name)):
            path = tensor.parts[0].path
            raise ModelError(f"{name} is {tensor.shape} in {path} but the config needs {shape}; undo the override")
        located[name] = tensor
        used.add(found)
    for name in stored if config.implementation == "native" else ():
        if name.endswith(".bias") and name not in used and name.removesuffix("bias") + "weight" in used:
            raise ModelError(f"{folder} has {name} but the config has no such bias; set attention_bias or mlp_bias")
    return located


def safetensors_header(shapes: Mapping[str, tuple[int, ...]], dtype: str, others: Mapping[str, str] = {}) -> bytes:
    """Return the header of a safetensors file that holds tensors of these shapes.

    The library's own writer needs all tensors in memory at once. `others` has the types of those that are not of
    `dtype`.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape in shapes.items():
        end = offset + math.prod(shape) * TYPES[others.get(name, dtype)][1]
        header[name] = {"dtype": others.get(name, dtype), "shape": shape, "data_offsets": (offset, end)}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_tensors(
    tensors: Mapping[str, ExportedTensor], file: IO[bytes], dtype: str, advance: Callable[[int], None] = lambda _: None
) -> None:
    """Write one safetensors file. `dtype` is the type of the tensors that have none of their own.

    `advance` is called with the number of elements in each slice that has been written.
    """
    types = {name: tensor.dtype or dtype for name, tensor in tensors.items()}
    file.write(safetensors_header({name: tensor.shape for name, tensor in tensors.items()}, dtype, types))
    for name, tensor in tensors.items():
        for values in tensor.values():
            file.write(as_bytes(values, types[name]))
            advance(values.numel())


def write_weights(
    tensors: Mapping[str, ExportedTensor],
    folder: Path,
    dtype: str,
    shard_bytes: int,
    advance: Callable[[int], None] = lambda _: None,
) -> None:
    """Write the tensors to `folder` as safetensors files of about `shard_bytes`, with an index if there are several."""
    sizes = {name: math.prod(tensor.shape) * TYPES[tensor.dtype or dtype][1] for name, tensor in tensors.items()}
    shards: list[dict[str, ExportedTensor]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = tensors[name]
        room -= size
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        with open(folder / file_name, "wb") as file:
            write_tensors(shard, file, dtype, advance)
        weight_map |= dict.fromkeys(shard, file_name)
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(sizes.values())},
            "weight_map": weight_map,
        }
        (folder / INDEX).write_text(json.dumps(index, indent=2))
