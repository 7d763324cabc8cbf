"""Sampling with Transformers' `generate` and its KV cache.

`generate` is called several times for one batch, and each call goes on from the cache of the one before. The first
computes each distinct prompt once, however many answers it gets. Between the later ones, finished answers leave.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor
from transformers import Cache, GenerationConfig
from transformers.initialization import no_init_weights

from packtrain.checkpoint.export import DTYPES
from packtrain.node.host import free_memory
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
_FINISHED_SHARE = 1 / 8  # of a batch, at which dropping them pays for copying the cache


@dataclass
class _Row:
    """One answer in the making."""

    job: Job
    draws: random.Random
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False

    @property
    def room(self) -> int:
        return 0 if self.finished else self.job.max_tokens - len(self.tokens)


def kernel_options(config: ModelConfig) -> dict[str, Any]:
    """Return the options with which Transformers computes this model correctly, where its default kernels do not."""
    # torch's fused attention has no cap on the scores, and Transformers would leave the cap out.
    options = {"attn_implementation": "eager"} if config.to_hf().get("attn_logit_softcapping") else {}
    return options | experts_options(config.base_parameters)


class TransformersEngine:
    name = "Transformers"

    def __init__(self, model: SampledModel, device: str, keeps_apart: Collection[str]) -> None:
        self.keeps_apart: Collection[str] = dict.fromkeys(keeps_apart)
        self._model = model
        self._device = torch.device(device)
        self._dtype = torch_type(DTYPES[model.precision][0])
        self._tokenizer = Tokenizer.from_str(model.tokenizer_files["tokenizer.json"].decode())
        if registered := getattr(model.config.architecture, "registered", None):  # it may be the user's own class
            registered()
        options = kernel_options(model.config)
        with no_init_weights():
            self._network = make_model(model.described, device, self._dtype, **options).eval().requires_grad_(False)
        self._network.tie_weights()
        self._network.generation_config = GenerationConfig(do_sample=False, pad_token_id=0, use_cache=True)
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
        by_job = [[_Row(job, random.Random(seed)) for seed in job.seeds] for job in jobs]
        with quietly():
            for batch in _batches(
                [row for rows in by_job for row in rows],
                self._room_in_tokens(),
                self._model.config.architecture.short_length,
            ):
                self._complete(batch)
        return [[Answer(row.tokens, row.logprobs, row.finished) for row in rows] for rows in by_job]

    def _room_in_tokens(self) -> int:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            spare = torch.cuda.mem_get_info(self._device)[0] // 2
        else:
            spare = min(free_memory() // 4, _HOST_BYTES)
        return spare // bytes_for_a_token(self._model.config, self._dtype.itemsize)

    def _complete(self, rows: list[_Row]) -> None:
        prompts = {prompt: number for number, prompt in enumerate(dict.fromkeys(row.job.prompt for row in rows))}
        longest = max(map(len, prompts))
        ids = torch.tensor([[0] * (longest - len(each)) + list(each) for each in prompts], device=self._device)
        padding = torch.tensor([longest - len(each) for each in prompts], device=self._device)
        places = [prompts[row.job.prompt] for row in rows]  # of each row, in `ids` and in the cache
        cache = None
        steps = 1
        while True:
            before = len(rows[0].tokens)
            chooser = _Chooser(rows, places, self._tokenizer)
            result = self._network.generate(
                ids,
                attention_mask=(torch.arange(ids.shape[1], device=self._device) >= padding[:, None]).long(),
                max_new_tokens=steps,
                logits_processor=[chooser],
                stopping_criteria=[chooser.should_pause],
                return_dict_in_generate=True,
                **({} if cache is None else {"cache": cache}),
            )
            if not (going_on := [(row, place) for row, place in zip(rows, places, strict=True) if row.room]):
                return
            rows = [row for row, _ in going_on]
            kept = torch.tensor([place for _, place in going_on], device=self._device)
            ids = torch.cat((ids[kept], ids.new_tensor([row.tokens[before:] for row in rows])), 1)
            padding = padding[kept]
            places = list(range(len(rows)))
            steps = min(row.room for row in rows)  # so that no row passes the model's last position
            # A model that keeps its state in a form of its own computes the remaining rows' tokens again.
            if (cache := result.cache if isinstance(result.cache, Cache) else None) is not None:
                cache.reorder_cache(kept)


class _Chooser:
    """A logits processor that draws each row's token from the row's own random numbers, and has `generate` take it."""

    def __init__(self, rows: list[_Row], places: list[int], tokenizer: Tokenizer) -> None:
        self._rows = rows
        self._places = places
        self._tokenizer = tokenizer

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        places = ids.new_tensor(self._places)
        temperatures = scores.new_tensor([row.job.temperature for row in self._rows])[:, None]
        log_probs = (scores[places] / temperatures.where(temperatures > 0, 1)).log_softmax(1)
        chosen = log_probs.argmax(1, keepdim=True)
        if any(row.job.temperature for row in self._rows):
            bounds = log_probs.exp().cumsum(1)
            # A draw lies in (0, 1], so it never falls on a token of probability 0.
            draws = bounds.new_tensor([1 - row.draws.random() for row in self._rows])[:, None] * bounds[:, -1:]
            drawn = torch.searchsorted(bounds, draws).clamp(max=scores.shape[1] - 1)
            chosen = drawn.where(temperatures > 0, chosen)
        found = zip(self._rows, chosen[:, 0].tolist(), log_probs.gather(1, chosen)[:, 0].tolist(), strict=True)
        for row, token, log_prob in found:
            if row.room:
                row.tokens.append(token)
                row.logprobs.append(log_prob)
                row.finished = row.job.is_finished_by(row.tokens, self._tokenizer)
        return torch.zeros_like(scores).index_put_((places, chosen[:, 0]), scores.new_ones(()))

    def should_pause(self, ids: Tensor, scores: Any, **_: Any) -> Tensor:
        """Stop all rows together, once enough of them have finished."""
        finished = sum(not row.room for row in self._rows)
        return torch.full((len(ids),), finished >= _FINISHED_SHARE * len(self._rows), device=ids.device)


def _batches(rows: list[_Row], room: int, short_length: int) -> Iterator[list[_Row]]:
    """Cut the rows into batches whose prompts have similar lengths, and whose padded tokens fit in `room`.

    LongRoPE changes its factors for a whole batch once one row passes `short_length`. So a prompt up to that length
    shares a batch only with prompts of the same length.
    """
    batch: list[_Row] = []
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
