"""From the recipe that is asked for and a checkpoint to the recipe that the run goes on with."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from packtrain.checkpoint.store import Checkpoint
from packtrain.data.corpus import READING_VERSION, Corpus
from packtrain.data.plan import Position
from packtrain.data.prepare import prepare_data
from packtrain.errors import InputError
from packtrain.objectives import ObjectiveCode
from packtrain.preparation import PreparedRun, stated_identity
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.sections import Source
from packtrain.runs.folder import RunFolder
from packtrain.runs.steering.course import Course
from packtrain.runs.steering.history import History
from packtrain.runs.steering.settings import Timeline, at, differing, timeline
from packtrain.runs.steering.splicing import Splice
from packtrain_models.config import ModelConfig
from packtrain_models.parameters import ParameterTable

_IN_THE_HISTORY = ("data.sources", "data.seq_len", "batch.", "optim.")  # earlier formats had them in the identity
_ALWAYS_READ = (
    "text", "content", "input_ids", "tokens", "token_ids", "messages", "conversations", "conversation", "prompt",
    "completion", "response", "instruction", "output",
)  # fmt: skip


@dataclass(frozen=True)
class Steered:
    prepared: PreparedRun
    changes: tuple[str, ...] = ()  # that hold from the next iteration on, and were not in the run's recipe
    is_a_phase: bool = True


def steer(
    asked: PreparedRun, checkpoint: Checkpoint, folder: RunFolder, accepted: bool, parent: RunFolder | None = None
) -> Steered:
    """`parent` holds the checkpoint, if this is a branch's start. Refuses a change that is not `accepted`."""
    history, stored = History.of(checkpoint, parent or folder, asked), folder.stored_recipe()
    lasting = _changes_that_are_no_phase(asked, checkpoint)
    trained = _other_recipe(parent or folder)
    _refuse_other_tensors(asked.config, checkpoint, trained, lasting)
    has_frozen = any(not spec.trains for spec in checkpoint.parameters.values())
    if has_frozen and any(
        change.startswith(("model.source:", *(() if asked.weights_digest else ("seed:",)))) for change in lasting
    ):
        raise InputError(
            f"{trained} ({'; '.join(lasting)}). Its frozen weights are in no checkpoint, so it needs the very weights "
            "that it started from; put them back, or start a new run"
        )
    skip, sources = _skipped(asked.recipe, history, stored), _Sources(asked, history)
    if not sources.find_the_dropped():
        lasting.append(f"data.sources: {_documents_differ(asked, checkpoint)}")
    if lasting:
        before, now = (at(timeline(each), checkpoint.iteration) for each in (history.recipe, asked.recipe))
        keys = sorted(key for key in differing(before, now) if isinstance(key, str))
        changes = *lasting, *(f"{key}: {before[key]} before, {now[key]} now" for key in keys)
        if not accepted:
            raise _no_phase(trained, changes)
        anchor = history.standing._replace(positions=sources.positions())
        return Steered(asked.replanned(asked.recipe.override({"data.skip": skip}), None, anchor), changes, False)
    splice, leading = Splice(asked, history, sources.slots, sources.sources, sources.corpora), None
    changes = tuple(splice.changes_by_hand())
    if changes and not (accepted or parent):
        if (leading := splice.course.accepted_earlier(timeline(stored) if stored else {})) is None:
            raise _not_accepted(trained, changes, checkpoint)
        changes = ()
    return Steered(splice.result(skip, leading), changes)


def refuse_evident_changes(
    recipe: Recipe,
    model: tuple[ModelConfig, ObjectiveCode] | None,
    checkpoint: Checkpoint,
    folder: RunFolder,
    accepted: bool,
) -> None:
    """Those of `steer`'s refusals that need neither the data nor the weights. The checkpoint must have a history."""
    trained, before = _other_recipe(folder), checkpoint.about["identity"]
    now = stated_identity(recipe, *model) if model else {"seed": recipe.seed}
    lasting = [f"{key}: {before.get(key)} before, {now[key]} now" for key in now if before.get(key) != now[key]]
    if model:
        _refuse_other_tensors(model[0], checkpoint, trained, lasting)
    if lasting and not accepted:
        raise _no_phase(trained, lasting)
    if accepted:  # a change of the documents, which cannot be seen here, would let anything else pass
        return
    had, stored = Recipe.model_validate(checkpoint.about["history"]["recipe"]), folder.stored_recipe()
    course = Course(_without_weights(had), _without_weights(recipe), checkpoint.iteration)
    course.refuse_new_phases_in_the_past(recipe, course.wanted, ())
    if (changes := course.described_changes()) and not course.accepted_earlier(_without_weights(stored)):
        raise _not_accepted(trained, changes, checkpoint)


def _without_weights(recipe: Recipe | None) -> Timeline:
    phases = timeline(recipe) if recipe else {}
    return {start: {key: each[key] for key in each if isinstance(key, str)} for start, each in phases.items()}


def _other_recipe(folder: RunFolder) -> str:
    return f"{folder.location} was trained with another recipe"


def _refuse_other_tensors(config: ModelConfig, checkpoint: Checkpoint, trained: str, changes: Sequence[str]) -> None:
    if _saved_tensors(checkpoint.parameters) != _saved_tensors(config.parameters):
        fix = "Undo the change, or start a new run, whose model.source may be this one"
        listed = "; ".join(changes) or "lora or model.freeze differ"
        raise InputError(f"{trained} ({listed}), and its tensors do not fit this model. {fix}")


def _no_phase(trained: str, changes: Sequence[str]) -> InputError:
    return InputError(
        f"{trained} ({'; '.join(changes)}). Undo the change, change run.dir, or continue anyway with "
        "--accept-changes. No phase can make that change, so the run's recipe would no longer replay it"
    )


def _not_accepted(trained: str, changes: Sequence[str], checkpoint: Checkpoint) -> InputError:
    return InputError(
        f"{trained} ({'; '.join(changes)}). Undo the change, change run.dir, or add --accept-changes to make "
        f"it a phase from iteration {checkpoint.iteration + 1}"
    )


def _changes_that_are_no_phase(asked: PreparedRun, checkpoint: Checkpoint) -> list[str]:
    before, now = checkpoint.about["identity"], asked.identity
    keys = [key for key in {**before, **now} if not key.startswith(_IN_THE_HISTORY) and before.get(key) != now.get(key)]
    if None in (before.get("data.overlong"), now["data.overlong"]):  # on one side, no record was too long
        keys = [key for key in keys if key != "data.overlong"]
    if asked.recipe.model.source and not asked.weights_digest:  # only the data is being looked at
        keys = [key for key in keys if key != "model.source"]
    described = {"model.source": "the initial weights differ", "lora.source": "the initial adapter differs"}
    return [f"{key}: " + described.get(key, f"{before.get(key)} before, {now.get(key)} now") for key in keys]


def _saved_tensors(table: ParameterTable) -> dict[str, object]:
    return {name: (spec.shape, spec.kinds) for name, spec in table.items()}


def _documents_differ(asked: PreparedRun, checkpoint: Checkpoint) -> str:
    text = "the documents, the tokenizer or the chat template differ"
    if checkpoint.about.get("reading_version", 1) >= READING_VERSION:
        return text
    found = (
        each for corpus in asked.data.corpora for key in ("used_fields", "notes") for each in corpus.description[key]
    )
    names = sorted({name for name in found if name.casefold() not in _ALWAYS_READ})
    listed = ", ".join(names) or "the context that each answer is trained after"
    return f"{text}, or an earlier Packtrain read them differently, without: {listed}"


def _skipped(asked: Recipe, history: History, stored: Recipe | None) -> list[tuple[int, int]]:
    """What the run has passed over, and what the asked recipe or the run's own will pass over."""
    done = history.standing.iteration
    past = [(first, min(last, done)) for first, last in history.recipe.data.skip if first <= done]
    for first, last in asked.data.skip:
        if first <= done and not any(low <= first and min(last, done) <= high for low, high in past):
            raise InputError(
                f"data.skip has [{first}, {last}], but the run is at iteration {done} and has trained on that. Go "
                f"back to a checkpoint before {first} with `packtrain rollback`, or remove the range"
            )
    ranges = *asked.data.skip, *(stored.data.skip if stored else ())
    return [*past, *((max(first, done + 1), last) for first, last in ranges if last > done)]


class _Sources:
    """The asked recipe's sources, matched by their documents with those that the run has had."""

    def __init__(self, asked: PreparedRun, history: History) -> None:
        self._asked, self._history, digests = asked, history, asked.data.digests
        self._had = history.recipe.at(history.standing.iteration).data.sources
        unmatched, self._matches = dict(enumerate(history.digests)), dict[int, int]()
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
        """False unless each source that the recipe no longer lists is still as it was, for a replay to read."""
        for slot in self._dropped:
            source = self._had[slot]
            alone = {"data.sources": [dict(source) | {"weight": 1}], "phases": [], "parallel.data": 1}
            with contextlib.suppress(InputError):
                recipe = self._asked.recipe.override(alone)
                data = prepare_data(recipe, self._asked.config.vocab_size, pairs=self._asked.objective.pairs)
                if data.digests == [self._history.digests[slot]]:
                    self._by_slot[slot] = source, data.corpora[0]
            if slot not in self._by_slot:
                return False
        return True

    def positions(self) -> tuple[Position, ...]:
        """For the asked recipe's sources. One whose documents changed takes the place of its namesake."""
        known, left, positions = self._history.standing.positions, list(self._dropped), list[Position]()
        for number, source in enumerate(self._asked.data.planner.sources):
            alike = sorted(left, key=lambda slot: self._had[slot].origin != source.origin)
            slot = self._matches.get(number, alike[0] if alike else None)
            left = [each for each in left if each != slot]
            positions.append(Position() if slot is None else known[slot])
        return tuple(positions)
