"""From prompts to jobs, and from answers to rows that a step can train on. This module imports no torch."""

from __future__ import annotations

import itertools
import math
import numbers
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from packtrain.data.tasks.fields import BadItem
from packtrain.data.tasks.prompts import PromptEncoder
from packtrain.data.tasks.reading import naming
from packtrain.errors import InputError
from packtrain.recipe.sampling import MOST_ANSWERS
from packtrain.sampling.jobs import Job, seeds_for
from packtrain.sampling.turns import Sampled

Rollout = dict[str, Any]
_SMALLEST_SPREAD = 1e-4  # added to the rewards' standard deviation, as in TRL


def rollouts_of(job: Job, sampled: Sampled, tokenizer: Tokenizer, earlier: Any = None) -> list[Rollout]:
    """Join each answer to its prompt. If the prompt is the rollout `earlier`, its answers stay trained too."""
    has_answers = isinstance(earlier, Mapping) and earlier.keys() >= {"loss_mask", "logprobs"}
    mask = list(map(int, earlier["loss_mask"])) if has_answers else [0] * len(job.prompt)
    logprobs = list(map(float, earlier["logprobs"])) if has_answers else [0.0] * len(job.prompt)
    return [
        {
            "input_ids": [*job.prompt, *answer.tokens],
            "loss_mask": mask + [1] * len(answer.tokens),
            "logprobs": logprobs + answer.logprobs,
            "text": job.text_of(answer.tokens, tokenizer),
            "finished": answer.finished,
            "iteration": sampled.iteration,
        }
        for answer in sampled.answers
    ]


def extended(rollout: Any, addition: Any, encoder: PromptEncoder) -> Rollout:
    """Return the rollout with untrained tokens appended: further messages and a new prompt, or text, or token ids."""
    if not isinstance(rollout, Mapping) or not rollout.keys() >= {"input_ids", "loss_mask", "logprobs"}:
        raise InputError("only a rollout that `sample` has returned can be extended")
    with naming("the addition"):
        ids = encoder.continuation(rollout["input_ids"][-1], addition)
    return {
        **rollout,
        "input_ids": [*rollout["input_ids"], *ids],
        "loss_mask": [*rollout["loss_mask"], *[0] * len(ids)],
        "logprobs": [*rollout["logprobs"], *[0.0] * len(ids)],
    }


@dataclass(frozen=True)
class SampleArguments:
    """The arguments of `Trainer.sample`, which are checked when this is made."""

    n: int
    max_tokens: int | None
    temperature: float
    stop: Any
    seed: object

    def __post_init__(self) -> None:
        if not isinstance(self.n, numbers.Integral) or not 1 <= self.n <= MOST_ANSWERS:
            raise InputError(f"n is {self.n!r}; make it a whole number from 1 to {MOST_ANSWERS}")
        if self.max_tokens is not None and (not isinstance(self.max_tokens, numbers.Integral) or self.max_tokens < 1):
            raise InputError(f"max_tokens is {self.max_tokens!r}; make it a whole number of 1 or more")
        if not isinstance(self.temperature, numbers.Real) or not (
            self.temperature == 0 or 0.01 <= self.temperature <= 100
        ):
            raise InputError(f"the temperature is {self.temperature!r}; make it 0, or a number from 0.01 to 100")
        if not all(each != "" and isinstance(each, str | numbers.Integral) for each in self._stops):
            raise InputError(f"stop is {self.stop!r}; give a text, a token id, or a list of those")

    @property
    def _stops(self) -> list[Any]:
        is_a_list = isinstance(self.stop, list | tuple | set | frozenset)
        return [] if self.stop is None else list(self.stop) if is_a_list else [self.stop]

    def jobs(self, prompts: Sequence[Any], encoder: PromptEncoder, seq_len: int, ends: Iterable[int]) -> list[Job]:
        """Return a job for each prompt. An answer ends where its rollout would be longer than `seq_len`."""
        texts = tuple(each for each in self._stops if isinstance(each, str))
        end_tokens = frozenset([*ends, *(int(each) for each in self._stops if not isinstance(each, str))])
        seen = Counter[tuple[int, ...]]()
        jobs = []
        for number, prompt in enumerate(prompts):
            with naming(f"prompt {number}"):
                ids = encoder.prompt(prompt)
                if len(ids) >= seq_len:
                    raise BadItem(
                        f"its {len(ids):,} tokens leave no room for an answer, since data.seq_len is {seq_len:,}; "
                        "shorten it, or raise data.seq_len"
                    )
            # The seeds do not depend on the call's other prompts, except that equal ones get different answers.
            seeds = seeds_for(int(self.n), self.seed, ids, seen[ids])
            seen[ids] += 1
            room = int(min(self.max_tokens or math.inf, seq_len - len(ids)))
            jobs.append(Job(ids, room, end_tokens, texts, float(self.temperature), seeds))
        return jobs


def advantages_of(rewards: Sequence[Sequence[float]], scale: str) -> list[list[float]]:
    """Subtract each group's mean from its rewards, and divide by the deviation that `rollouts.scale_rewards` names."""
    of_the_batch = statistics.stdev(itertools.chain(*rewards))
    advantages = []
    for group in rewards:
        mean = statistics.mean(group)  # which is exact, so that equal rewards give exactly 0
        spread = statistics.stdev(group) if scale == "group" else of_the_batch
        advantages.append([(each - mean) / (1 if scale == "none" else spread + _SMALLEST_SPREAD) for each in group])
    return advantages
