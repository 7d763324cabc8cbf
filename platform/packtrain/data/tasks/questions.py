"""The tasks and the prompts as the ranks get them, and what their scores come to. Pure."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash


class Query(NamedTuple):
    """A document whose last positions are scored."""

    tokens: np.ndarray
    candidates: np.ndarray  # [positions, choices]: the ids that each choice goes on with
    choices: tuple[int, ...] = ()  # their numbers among all of the task's


@dataclass(frozen=True, eq=False)
class EncodedTask:
    name: str
    queries: tuple[Query, ...]
    answers: tuple[int | None, ...]  # for each item, the index of the right choice, or None for a fixed answer
    ends: tuple[int, ...]  # of each item's choices
    characters: np.ndarray  # of each choice
    unused_fields: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        """A hash of what is asked and of the right answers."""
        digest = xxhash.xxh3_64(repr((self.answers, self.ends)).encode() + self.characters.tobytes())
        for query in self.queries:
            digest.update(query.tokens.tobytes() + query.candidates.tobytes())
        return digest.hexdigest()

    def results(self, scores: np.ndarray) -> tuple[dict[str, Any], list[int | bool]]:
        """Return the task's fields of a metrics record, and each item's chosen index, or whether it was answered.

        `scores` is [choices, 3]: the summed log-probability, the tokens, and those that were not the likeliest.
        """
        chosen: list[int | bool] = []
        right = right_by_length = 0
        log_prob = tokens = 0.0
        for answer, start, stop in zip(self.answers, (0, *self.ends), self.ends, strict=False):
            item_scores = scores[start:stop]
            log_prob += item_scores[answer or 0, 0]
            tokens += item_scores[answer or 0, 1]
            if answer is None:
                chosen.append(bool(item_scores[0, 2] == 0))
                right += chosen[-1]
                right_by_length += chosen[-1]
            else:
                chosen.append(int(item_scores[:, 0].argmax()))
                right += chosen[-1] == answer
                right_by_length += int((item_scores[:, 0] / self.characters[start:stop]).argmax()) == answer
        count = len(chosen)
        figures = {"accuracy": right / count, "accuracy_norm": right_by_length / count}
        figures["answer_loss"] = float(-log_prob / tokens)
        if not math.isfinite(scores[:, 0].sum()):  # the first choice would count as chosen
            return {**dict.fromkeys(figures), "items": count}, chosen
        return {**figures, "items": count}, chosen


@dataclass(frozen=True)
class Questions:
    tasks: tuple[EncodedTask, ...] = ()
    prompts: tuple[tuple[int, ...], ...] = ()
    max_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.tasks or self.prompts)

    def notes(self) -> list[str]:
        """Name the fields of each task that are not part of its questions."""
        return [
            f"task {each.name}: fields not used: {', '.join(each.unused_fields)}"
            for each in self.tasks
            if each.unused_fields
        ]
