"""Completing answers with a Transformers model, token by token."""

from __future__ import annotations

import functools
import json
import math
import random
from dataclasses import dataclass, field
from typing import Any

import torch
from tokenizers import Tokenizer, models
from torch import Tensor
from transformers import Cache, GenerationConfig

from packtrain.sampling.jobs import Job
from packtrain_models.from_transformers.examination import perturb, running_a_shrunk_copy
from packtrain_models.from_transformers.shrinking import SHORT, shrunk_model

_FINISHED_SHARE = 1 / 8  # of a batch, at which dropping them pays for copying the cache
_TOLERANCE = 1e-3  # of a log-probability in fp32


@dataclass
class Row:
    """One answer in the making."""

    job: Job
    draws: random.Random
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False

    @property
    def room(self) -> int:
        return 0 if self.finished else self.job.max_tokens - len(self.tokens)


def complete_with_a_cache(network: Any, rows: list[Row], tokenizer: Tokenizer) -> None:
    """Complete the answers as one padded batch, with Transformers' `generate` and its KV cache.

    `generate` is called several times, and each call goes on from the cache of the one before. The first computes each
    distinct prompt once, however many answers it gets. Between the later ones, finished answers leave.
    """
    device = network.device
    network.generation_config = GenerationConfig(do_sample=False, pad_token_id=0, use_cache=True)
    prompts = {prompt: number for number, prompt in enumerate(dict.fromkeys(row.job.prompt for row in rows))}
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(each)) + list(each) for each in prompts], device=device)
    padding = torch.tensor([longest - len(each) for each in prompts], device=device)
    places = [prompts[row.job.prompt] for row in rows]  # of each row, in `ids` and in the cache
    cache = None
    steps = 1
    while True:
        before = len(rows[0].tokens)
        chooser = _Chooser(rows, places, tokenizer)
        result = network.generate(
            ids,
            attention_mask=(torch.arange(ids.shape[1], device=device) >= padding[:, None]).long(),
            max_new_tokens=steps,
            logits_processor=[chooser],
            stopping_criteria=[chooser.should_pause],
            return_dict_in_generate=True,
            **({} if cache is None else {"cache": cache}),
        )
        if not (going_on := [(row, place) for row, place in zip(rows, places, strict=True) if row.room]):
            return
        rows = [row for row, _ in going_on]
        kept = torch.tensor([place for _, place in going_on], device=device)
        ids = torch.cat((ids[kept], ids.new_tensor([row.tokens[before:] for row in rows])), 1)
        padding = padding[kept]
        places = list(range(len(rows)))
        steps = min(row.room for row in rows)  # so that no row passes the model's last position
        # A model that keeps its state in a form of its own computes the remaining rows' tokens again.
        if (cache := result.cache if isinstance(result.cache, Cache) else None) is not None:
            cache.reorder_cache(kept)


def complete_without_a_cache(network: Any, rows: list[Row], tokenizer: Tokenizer) -> None:
    """Complete one answer at a time. Each token needs a forward pass over all earlier ones, as in training."""
    for row in rows:
        choose = _Chooser([row], [0], tokenizer)
        while row.room:
            ids = torch.tensor([[*row.job.prompt, *row.tokens]], device=network.device)
            choose(ids, network(input_ids=ids, use_cache=False).logits[:, -1].float())


@functools.lru_cache(maxsize=4)
@torch.no_grad()
def has_a_sound_cache(written: str) -> bool:
    """Whether a shrunk copy of the model with this config.json answers alike with its KV cache and without it.

    Some of Transformers' models fail on a padded batch with a cache, and some give it other results than training does.
    """
    lengths = (2, 3), (2 * SHORT + 1, 2), (SHORT, 4)  # of each prompt and its answers
    jobs = [Job(tuple(range(3, 3 + prompt)), answer, frozenset(), temperature=1.0) for prompt, answer in lengths]
    cached, plain = ([Row(job, random.Random(seed)) for job in jobs for seed in (0, 1)] for _ in range(2))
    tokenizer = Tokenizer(models.BPE())  # only a stop text would need one
    with running_a_shrunk_copy():
        perturb(network := shrunk_model(json.loads(written))[1])
        complete_without_a_cache(network, plain, tokenizer)
        try:
            complete_with_a_cache(network, cached, tokenizer)
        except Exception:  # whatever the model's own code raises
            return False
    return all(
        math.isclose(ours, theirs, abs_tol=_TOLERANCE)
        for one, other in zip(cached, plain, strict=True)
        for ours, theirs in zip(one.logprobs, other.logprobs, strict=True)
    )


class _Chooser:
    """A logits processor that draws each row's token from the row's own random numbers, and has `generate` take it."""

    def __init__(self, rows: list[Row], places: list[int], tokenizer: Tokenizer) -> None:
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
