"""The sources of a recipe with `rollouts`, in which each record is a prompt and one sample of the run's order.

A set of prompts stands in for a corpus, so weights, epochs, phases and steering work as they do for documents. Only the
driver reads prompts, and it holds them in memory, so nothing of them goes into the token cache.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from packtrain.data.cache.access import Cache
from packtrain.data.cache.corpus import Corpus
from packtrain.data.documents.sources import list_inputs
from packtrain.data.documents.tokenizer import Codec
from packtrain.data.order.plan import DataPlan, Packing, Position
from packtrain.data.order.planning import Planner
from packtrain.data.step_source import RolloutSource
from packtrain.data.tasks.fields import BadItem
from packtrain.data.tasks.generated import graded_prompt
from packtrain.data.tasks.prompts import PromptEncoder, records_in
from packtrain.data.tasks.questions import GradedPrompt
from packtrain.errors import InputError
from packtrain.plugins.graders import GraderCode
from packtrain.recipe.data import Source
from packtrain.recipe.evaluation import TaskSource
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.sampling import BUILT_IN_GRADERS

FORMAT = "prompts"


@dataclass(frozen=True)
class PromptSet(Corpus):
    prompts: tuple[GradedPrompt, ...] = ()  # in the order of their hashes, so how they lie in files does not matter


def read_prompt_set(key: str, source: Source, recipe: Recipe, codec: Codec, vocab_size: int, root: Path) -> PromptSet:
    """Read and tokenise one source. A prompt must leave room for `rollouts.max_tokens` in every phase."""
    rollouts = recipe.rollouts
    assert rollouts is not None
    columns = source.columns | ({"prompt": source.field} if source.field else {})
    as_a_task = TaskSource.model_construct(**dict(source)).model_copy(update={"columns": columns, "field": None})
    files = list_inputs(key, as_a_task, root, recipe.defaults_version)
    encoder = PromptEncoder(codec, vocab_size, rollouts.chat)
    built_in = GraderCode("rollouts.reward", rollouts.reward) if rollouts.reward in BUILT_IN_GRADERS else None
    seq_len = min(each.data.seq_len for each in recipe.by_phase().values())
    prompts: list[GradedPrompt] = []
    skipped = Counter[str]()
    first_broken = None
    for place, record in records_in(files, columns):
        try:
            prompt = graded_prompt(place, record, encoder.prompt(record, columns), built_in)
        except BadItem as error:
            if recipe.data.broken == "error":
                raise InputError(f"{key}: {place}: {error}") from None
            skipped["broken"] += 1
            first_broken = first_broken or f"{place}: {error}"
            continue
        if len(prompt.ids) + (1 if recipe.overlong == "truncate" else rollouts.max_tokens) <= seq_len:
            prompts.append(prompt)
        elif recipe.overlong == "error":
            raise InputError(
                f"{key}: {place}: its {len(prompt.ids):,} tokens and rollouts.max_tokens ({rollouts.max_tokens:,}) "
                f"pass data.seq_len, which is {seq_len:,}; change one of those, or set data.overlong=drop"
            )
        else:
            skipped["overlong"] += 1
    if not prompts:
        why = first_broken or ("all are too long for data.seq_len" if skipped else "it is empty")
        raise InputError(f"{key}: {source.origin} has no prompts to answer; {why}")
    prompts.sort(key=lambda each: each.digest)
    description = _description(prompts, dict(skipped), RolloutSource().end_tokens(codec, ()))
    description["notes"] = [f"the first broken record at {first_broken}"] if first_broken else []
    return PromptSet(Cache(root), description["digest"], files, description, prompts=tuple(prompts))


def _description(prompts: Sequence[GradedPrompt], skipped: dict[str, int], end_tokens: list[int]) -> dict[str, Any]:
    """Describe the prompts with the keys that a corpus has."""
    lengths = [len(each.ids) for each in prompts]
    return {
        "format": FORMAT,
        "digest": xxhash.xxh3_128_hexdigest(b"".join(each.digest for each in prompts)),
        "documents": len(prompts),
        "tokens": sum(lengths),
        "shortest": min(lengths),
        "longest": max(lengths),
        "duplicates": len(prompts) - len({each.digest for each in prompts}),
        "skipped": skipped,
        "end_tokens": end_tokens,
        "first_broken": None,
        **{key: [] for key in ("shapes", "used_fields", "unused_fields")},
    }


class PromptPlanner(Planner):
    """Plans the order of prompts. They are not packed, so a change of `data.seq_len` leaves that order as it is."""

    def with_recipe(self, recipe: Recipe, training: Sequence[Corpus]) -> Planner:
        return PromptPlanner(recipe, training, ())

    def _whole(self, source: int, seq_len: int) -> Packing:
        corpus = self.training[source]
        count = corpus.description["documents"]
        counts = {"documents": count, "samples": count, "tokens": corpus.description["tokens"]}
        self.counts[corpus.name] = counts | {"truncated": 0, "dropped": 0}
        return Packing(corpus.name, count, count)

    def _at_length(self, source: int, position: Position, seq_len: int) -> Position:
        return super()._at_length(source, position, 1)


def prompts_of(iteration: int, plan: DataPlan, sets: Sequence[Corpus]) -> list[GradedPrompt]:
    """Return the prompts that an iteration answers."""
    phase = plan.phase(iteration)
    located = ((sets[source], n) for source, _, n in (phase.locate(i, plan.seed) for i in phase.samples(iteration)))
    return [each.prompts[number] for each, number in located if isinstance(each, PromptSet)]
