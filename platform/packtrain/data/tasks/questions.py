"""The tasks and the prompts as the ranks get them, and what their scores come to. Pure."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from packtrain.plugins.graders import GraderCode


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


class GradedPrompt(NamedTuple):
    """A prompt whose answer a function grades."""

    place: str  # its file and line, for a message
    record: dict[str, Any]  # as the function gets it
    ids: np.ndarray
    digest: bytes  # of the record and the ids

    @classmethod
    def of(cls, place: str, record: dict[str, Any], ids: Sequence[int]) -> GradedPrompt:
        tokens = np.array(ids, np.int32)
        written = json.dumps(sorted((str(name), value) for name, value in record.items()), default=repr)
        return cls(place, record, tokens, xxhash.xxh3_128_digest(tokens.tobytes() + written.encode()))


@dataclass(frozen=True, eq=False)
class GeneratedTask:
    """A task whose prompts the model answers greedily."""

    name: str
    prompts: tuple[GradedPrompt, ...]
    grader: GraderCode
    max_tokens: int
    stop: tuple[str, ...]
    timeout: float  # seconds, for one call of the grader

    @property
    def digest(self) -> str:
        """A hash of what is asked, and of how it is graded."""
        how = repr((self.grader.name, self.grader.digest, self.max_tokens, self.stop)).encode()
        return xxhash.xxh3_64_hexdigest(how + b"".join(each.digest for each in self.prompts))

    def results(self, scores: np.ndarray, cut_off: int) -> dict[str, Any]:
        """Return the task's fields of a metrics record. Its accuracy is the mean score, whatever the scores' range."""
        figures = dict.fromkeys(("accuracy", "accuracy_norm"), float(scores.mean()))
        return {**figures, "answer_loss": None, "items": len(scores), "cut_off_share": cut_off / len(scores)}


@dataclass(frozen=True)
class Questions:
    tasks: tuple[EncodedTask, ...] = ()
    prompts: tuple[tuple[int, ...], ...] = ()
    max_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()
    generated: tuple[GeneratedTask, ...] = ()
    tokenizer: str = ""  # the content of tokenizer.json, if anything is generated

    def __bool__(self) -> bool:
        return bool(self.tasks or self.prompts or self.generated)

    def digests(self, name: str) -> list[str]:
        """Return the hash of the task with this name, in a list that is empty if there is no such task."""
        scored = [task.digest for task in self.tasks if task.name == name]
        return scored + [task.digest for task in self.generated if task.name == name]

    def notes(self) -> list[str]:
        """Name the fields of each task that are not part of its questions."""
        return [
            f"task {each.name}: fields not used: {', '.join(each.unused_fields)}"
            for each in self.tasks
            if each.unused_fields
        ]
