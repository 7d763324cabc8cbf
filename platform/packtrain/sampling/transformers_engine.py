"""The sampling engine that needs only Transformers: its model, the weights' updates, and the size of a batch."""

from __future__ import annotations

import functools
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor
from transformers.initialization import no_init_weights

from packtrain.checkpoint.export import DTYPES
from packtrain.node.host import free_memory
from packtrain.sampling import decoding
from packtrain.sampling.decoding import Row
from packtrain.sampling.engine import LoraPair, SampledModel
from packtrain.sampling.jobs import Answer, Job
from packtrain.sampling.memory import bytes_for_a_token
from packtrain_models.boxes import Box
from packtrain_models.config import ModelConfig
from packtrain_models.from_transformers.skeleton import experts_options, make_model, quietly
from packtrain_models.stored.tensors import ReadRows, torch_type

_ELEMENTS_AT_ONCE = 1 << 23
_MOST_ROWS = 256  # of a batch, each of which has a few copies of its logits in fp32
_HOST_BYTES = 2 << 30  # for a batch on a CPU, where a larger one is no faster


def kernel_options(config: ModelConfig) -> dict[str, Any]:
    """Return the options with which Transformers computes this model correctly, where its default kernels do not."""
    # torch's fused attention has no cap on the scores, and Transformers would leave the cap out.
    options = {"attn_implementation": "eager"} if config.to_hf().get("attn_logit_softcapping") else {}
    return options | experts_options(config.base_parameters)


class TransformersEngine:
    def __init__(self, model: SampledModel, device: str, keeps_apart: Collection[str]) -> None:
        self.keeps_apart: Collection[str] = dict.fromkeys(keeps_apart)
        self._model = model
        self._device = torch.device(device)
        self._dtype = torch_type(DTYPES[model.precision][0])
        self._tokenizer = Tokenizer.from_str(model.tokenizer_files["tokenizer.json"].decode())
        if registered := getattr(model.config.architecture, "registered", None):  # it may be the user's own class
            registered()
        has_a_cache = model.config.implementation == "native" or decoding.has_a_sound_cache(model.config.written)
        self.name = "Transformers" if has_a_cache else "Transformers without a KV cache"
        self._complete = decoding.complete_with_a_cache if has_a_cache else decoding.complete_without_a_cache
        options = kernel_options(model.config)
        with no_init_weights():
            self._network = make_model(model.described, device, self._dtype, **options).eval().requires_grad_(False)
        self._network.tie_weights()
        self._pairs: dict[str, LoraPair] = {}
        for module in keeps_apart:
            self._network.get_submodule(module).register_forward_hook(functools.partial(self._add_lora, module))

    def _add_lora(self, module: str, _: object, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        down, up = self._pairs[module]
        return output.add_(F.linear(F.linear(inputs[0], down), up))

    def load_weights(self, read: ReadRows, changed: Collection[str]) -> None:
        held = self._network.state_dict()
        for name in changed:
            whole = Box.whole(self._model.tensors[name].shape)
            for rows in whole.run(0, whole.size, _ELEMENTS_AT_ONCE):
                held[name].view(whole.shape)[rows.within(whole)] = read(name, rows)

    def load_adapter(self, pairs: Mapping[str, LoraPair]) -> None:
        for module, pair in pairs.items():
            self._pairs[module] = LoraPair(*(each.to(self._device, self._dtype) for each in pair))

    def sleep(self) -> None:
        if self._device.type == "cuda":
            self._network.to("cpu")
            torch.cuda.empty_cache()

    def close(self) -> None:
        del self._network  # its hooks refer back to this object

    @torch.no_grad()
    def generate(self, jobs: Sequence[Job]) -> list[list[Answer]]:
        self._network.to(self._device)
        by_job = [[Row(job, random.Random(seed)) for seed in job.seeds] for job in jobs]
        with quietly():
            for batch in _batches(
                [row for rows in by_job for row in rows],
                self._room_in_tokens(),
                self._model.config.architecture.short_length,
            ):
                self._complete(self._network, batch, self._tokenizer)
        return [[Answer(row.tokens, row.logprobs, row.finished) for row in rows] for rows in by_job]

    def _room_in_tokens(self) -> int:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            spare = torch.cuda.mem_get_info(self._device)[0] // 2
        else:
            spare = min(free_memory() // 4, _HOST_BYTES)
        return spare // bytes_for_a_token(self._model.config, self._dtype.itemsize)


def _batches(rows: list[Row], room: int, short_length: int) -> Iterator[list[Row]]:
    """Cut the rows into batches whose prompts have similar lengths, and whose padded tokens fit in `room`.

    LongRoPE changes its factors for a whole batch once one row passes `short_length`. So a prompt up to that length
    shares a batch only with prompts of the same length.
    """
    batch: list[Row] = []
    longest_answer = 0
    for row in sorted(rows, key=lambda row: (len(row.job.prompt), row.job.prompt)):
        length = len(row.job.prompt) + max(longest_answer, row.job.max_tokens)
        is_full = len(batch) == _MOST_ROWS or (len(batch) + 1) * length > room
        shortest = len(batch[0].job.prompt) if batch else 0
        is_unlike = length > 2 * (shortest + longest_answer) or short_length >= shortest != len(row.job.prompt)
        if batch and (is_full or is_unlike):
            yield batch
            batch, longest_answer = [], 0
        batch.append(row)
        longest_answer = max(longest_answer, row.job.max_tokens)
    if batch:
        yield batch
