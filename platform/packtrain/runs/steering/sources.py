"""The sources of a command's recipe, matched by their documents with those that the run has had."""

from __future__ import annotations

import contextlib

from packtrain.data.cache.corpus import Corpus
from packtrain.data.order.plan import Position
from packtrain.data.prepare import prepare_data
from packtrain.errors import InputError
from packtrain.model.teacher import prefix_limit_of
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.data import Source
from packtrain.runs.steering.history import History


class MatchedSources:
    def __init__(self, asked: PreparedRun, history: History) -> None:
        self._asked = asked
        self._history = history
        digests = asked.data.digests
        self._had = history.recipe.at(history.standing.iteration).data.sources
        unmatched = dict(enumerate(history.digests))
        self._matches = dict[int, int]()
        for number, digest in enumerate(digests):
            if (slot := next((slot for slot, had in unmatched.items() if had == digest), None)) is not None:
                self._matches[number] = slot
                del unmatched[slot]
        self._dropped = list(unmatched)
        further = iter(range(len(history.digests), len(history.digests) + len(digests)))
        self.slots = [self._matches[n] if n in self._matches else next(further) for n in range(len(digests))]
        pairs = zip(asked.data.planner.sources, asked.data.corpora, strict=True)
        self._by_slot: dict[int, tuple[Source, Corpus]] = dict(zip(self.slots, pairs, strict=True))

    @property
    def sources(self) -> list[Source]:
        return [self._by_slot[slot][0] for slot in sorted(self._by_slot)]

    @property
    def corpora(self) -> list[Corpus]:
        return [self._by_slot[slot][1] for slot in sorted(self._by_slot)]

    def find_the_dropped(self) -> bool:
        """Prepare the sources that the recipe no longer lists, since a replay must read them.

        Return False unless each of them is still as it was.
        """
        for slot in self._dropped:
            source = self._had[slot]
            alone = {"data.sources": [dict(source) | {"weight": 1}], "phases": [], "parallel": {}}
            with contextlib.suppress(InputError):
                recipe = self._asked.recipe.override(alone)
                objective = self._asked.objective
                config = self._asked.config
                limit = prefix_limit_of(recipe, config)
                data = prepare_data(
                    recipe, config.vocab_size, pairs=objective.pairs, fields=objective.fields, prefix_limit=limit
                )
                if data.digests == [self._history.digests[slot]]:
                    self._by_slot[slot] = source, data.corpora[0]
            if slot not in self._by_slot:
                return False
        return True

    def positions(self) -> tuple[Position, ...]:
        """Return how far the run has read in each of the asked recipe's sources.

        A source whose documents changed takes the place of its namesake.
        """
        known = self._history.standing.positions
        left = list(self._dropped)
        positions = list[Position]()
        for number, source in enumerate(self._asked.data.planner.sources):
            alike = sorted(left, key=lambda slot: self._had[slot].origin != source.origin)
            slot = self._matches.get(number, alike[0] if alike else None)
            left = [each for each in left if each != slot]
            positions.append(Position() if slot is None else known[slot])
        return tuple(positions)
