"""From the recipe that is asked for and a checkpoint to the recipe that the run goes on with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from packtrain.checkpoint.about import selection_version_of
from packtrain.checkpoint.store import StoredCheckpoint
from packtrain.data.cache.corpus import SELECTION_VERSION, reading_version
from packtrain.data.step_source import step_source_of
from packtrain.errors import InputError
from packtrain.plugins.objectives import ObjectiveCode
from packtrain.preparation.prepared_run import PreparedRun, stated_identity
from packtrain.recipe.inputs import INPUT_KEYS, named_inputs
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.running import ENDLESS
from packtrain.runs.folder import RunFolder
from packtrain.runs.steering.changes import RecipeChange, changes_between, coming_changes
from packtrain.runs.steering.commands import Commands, has_commands
from packtrain.runs.steering.course import Course, Wish
from packtrain.runs.steering.history import History
from packtrain.runs.steering.settings import are_alike, at, timeline, top_settings, written
from packtrain.runs.steering.sources import MatchedSources
from packtrain.runs.steering.splicing import Splice
from packtrain.runs.stored_steps import within_the_stored_steps
from packtrain.runs.upgrades.continuing import history_of, with_muon_where_it_was
from packtrain_models.config import ModelConfig
from packtrain_models.parameters import ParameterTable, saved_tensors

_IN_THE_HISTORY = ("data.sources", "data.seq_len", "batch.", "optim.")  # earlier formats had them in the identity
_OPTIMISER = ("optim.kind", "optim.options")
_ALWAYS_READ = (
    "text", "content", "input_ids", "tokens", "token_ids", "messages", "conversations", "conversation", "prompt",
    "completion", "response", "instruction", "output",
)  # fmt: skip
_MOST_ANNOUNCED = 20  # phases


@dataclass(frozen=True)
class Steered:
    prepared: PreparedRun
    commands: Commands  # with this one
    course: Course
    changes: tuple[RecipeChange, ...] = ()  # that this command makes by hand, and that need the flag
    is_a_phase: bool = True

    def store(self, folder: RunFolder) -> None:
        folder.write_recipe(self.prepared.recipe, self.prepared.data.anchor)
        self.commands.write(folder)

    def announcement(self) -> Iterator[str]:
        """Yield the log's lines on which settings change, and from which iteration."""
        course = self.course
        last = self.prepared.data.iterations
        coming = [each for each in coming_changes(course.before, course.future) if each[0] <= last]
        for start, changes in coming[:_MOST_ANNOUNCED]:
            yield f"from iteration {start}: {'; '.join(map(str, changes))}"
        if len(coming) > _MOST_ANNOUNCED:
            yield f"and {len(coming) - _MOST_ANNOUNCED:,} later phases, which recipe.yaml lists"
        elif course.done and not coming and self.is_a_phase:
            yield f"no setting changes from iteration {course.done + 1} {'on' if last == ENDLESS else f'to {last}'}"
        if skips := [
            [max(low, course.done + 1), high] for low, high in self.prepared.recipe.data.skip if high > course.done
        ]:
            yield f"data.skip passes over {', '.join(map(str, skips[:_MOST_ANNOUNCED]))}"
        for change in course.outweighed():
            yield (
                f"note: {change.key} is {change.after}, since a phase has replaced the {change.before} that the "
                f"command gives; to go back to that, add a phase from iteration {course.done + 1}"
            )


def steer_a_new_run(asked: PreparedRun, folder: RunFolder) -> Steered:
    """Work out the recipe of a run that has no checkpoint yet.

    If it replays another run's recipe, an override outweighs that run's changes.
    """
    recipe = asked.recipe
    earlier = Commands.of(folder) if has_commands(folder) else Commands()
    course = Course(
        {},
        {},
        replace(_with_origin_changes(earlier, recipe), first=top_settings(recipe)),
        Wish.of(recipe),
        0,
    )
    if not are_alike(timeline(recipe), course.future):
        recipe = written(recipe, asked.data.planner.sources, course.future)
    return Steered(asked.replanned(recipe.untyped(), None, None), course.remembered(recipe), course)


def steer(
    asked: PreparedRun, checkpoint: StoredCheckpoint, folder: RunFolder, accepted: bool, parent: RunFolder | None = None
) -> Steered:
    """Work out the recipe that a run goes on with from this checkpoint. Refuse a change that is not `accepted`.

    `parent` holds the checkpoint, if this is a branch's start.
    """
    asked = with_muon_where_it_was(asked, checkpoint)
    history = history_of(checkpoint, parent or folder, asked)
    if (fed_by := step_source_of(history.recipe).name) != asked.source.name:
        raise InputError(
            f"{(parent or folder).location} was trained on {fed_by}, and a run cannot change between the two; start "
            "a new run, whose model.source may be this one"
        )
    stored = folder.stored_recipe()
    if parent and not has_commands(folder):
        earlier = Commands.of(parent, history.recipe).as_of(checkpoint.iteration + 1)
    else:
        earlier = Commands.of(folder, history.recipe)
    if asked.recipe.origin != folder.location:
        earlier = _with_origin_changes(earlier, asked.recipe)
    lasting = _changes_that_are_no_phase(asked, checkpoint)
    trained = _other_recipe(parent or folder)
    _refuse_other_tensors(asked.config, checkpoint, trained, lasting)
    deciding_the_weights = {"model.source"} if asked.weights_digest else {"model.source", "seed"}
    has_frozen = any(spec.is_frozen for spec in checkpoint.parameters.values())
    if has_frozen and any(change.key in deciding_the_weights for change in lasting):
        raise InputError(
            f"{trained} ({_listed(lasting)}). Its frozen weights are in no checkpoint, so it needs the very weights "
            "that it started from; put them back, or start a new run"
        )
    skip = _skipped(asked.recipe, history, stored)
    if asked.source.is_open_ended:  # an earlier release's rollback may have left ranges that new steps would meet
        skip = within_the_stored_steps(skip, folder, checkpoint.iteration)
    sources = MatchedSources(asked, history)
    if not sources.find_the_dropped():
        documents = tuple(asked.data.digests)
        lasting.append(RecipeChange("data.sources", history.digests, documents, _documents_differ(asked, checkpoint)))
    planned = timeline(stored) if stored else {}
    if lasting:
        wish = Wish.of(asked.recipe).without_the_sources()
        course = Course(timeline(history.recipe), planned, earlier, wish, checkpoint.iteration)
        changes = (*lasting, *course.described(course.changes_needing_acceptance()))
        fingerprint = _fingerprint(lasting, checkpoint)
        if not accepted and (fingerprint != earlier.accepted or len(changes) > len(lasting)):
            raise _no_phase(trained, changes)
        recipe = asked.recipe
        phases = {
            start: at(wish.phases, start) | {key: value for key, value in each.items() if isinstance(key, str)}
            for start, each in course.past.items()
        }
        if not are_alike(wish.phases, phases | course.future):
            recipe = written(recipe, asked.data.planner.sources, phases | course.future)
        anchor = history.standing._replace(positions=sources.positions())
        prepared = asked.replanned(recipe.override({"data.skip": skip}).untyped(), None, anchor)
        return Steered(prepared, replace(course.remembered(recipe), accepted=fingerprint), course, changes, False)
    splice = Splice(asked, history, planned, earlier, sources.slots, sources.sources, sources.corpora)
    if (by_hand := splice.changes_needing_the_flag()) and not (accepted or parent):
        raise _not_accepted(trained, by_hand, checkpoint)
    prepared = splice.result(skip)
    return Steered(prepared, splice.course.remembered(prepared.recipe), splice.course, tuple(by_hand))


def _with_origin_changes(earlier: Commands, recipe: Recipe) -> Commands:
    """Add the changes by hand of the run that the recipe was loaded from, which has them among its phases."""
    theirs = Commands.of(RunFolder(recipe.origin)).by_hand if recipe.origin else ()
    return replace(earlier, by_hand=(*earlier.by_hand, *(each for each in theirs if each not in earlier.by_hand)))


def _fingerprint(lasting: Sequence[RecipeChange], checkpoint: StoredCheckpoint) -> tuple[str, ...]:
    return tuple(f"after iteration {checkpoint.iteration}, {change.key}={change.after}" for change in lasting)


def refuse_evident_changes(
    recipe: Recipe,
    model: tuple[ModelConfig, ObjectiveCode] | None,
    checkpoint: StoredCheckpoint,
    folder: RunFolder,
    accepted: bool,
) -> None:
    """Make those of `steer`'s refusals that need neither the data nor the weights.

    The checkpoint must have a history.
    """
    trained = _other_recipe(folder)
    had = Recipe.from_stored(checkpoint.about["history"]["recipe"])
    earlier = _with_origin_changes(Commands.of(folder, had), recipe)
    stored = folder.stored_recipe()
    now = stated_identity(recipe, *model) if model else {"seed": recipe.seed}
    lasting = changes_between(checkpoint.about["identity"], now)
    if model:
        _refuse_other_tensors(model[0], checkpoint, trained, lasting)
    if not accepted and not set(_fingerprint(lasting, checkpoint)) <= set(earlier.accepted):
        raise _no_phase(trained, lasting)
    if accepted or lasting:  # a change of the documents, which cannot be seen here, would let anything else pass
        return
    wish = Wish.of(recipe).without_the_sources()
    course = Course(timeline(had), timeline(stored) if stored else {}, earlier, wish, checkpoint.iteration)
    course.refuse_new_phases_in_the_past({start: set(keys) & wish.top.keys() for start, keys in wish.stated.items()})
    if changes := course.described(course.changes_needing_acceptance()):
        raise _not_accepted(trained, changes, checkpoint)


def _listed(changes: Sequence[RecipeChange]) -> str:
    return "; ".join(map(str, changes))


def _other_recipe(folder: RunFolder) -> str:
    return f"{folder.location} was trained with another recipe"


def _refuse_other_tensors(
    config: ModelConfig, checkpoint: StoredCheckpoint, trained: str, changes: Sequence[RecipeChange]
) -> None:
    def without_balancing(table: ParameterTable) -> ParameterTable:
        """Return the table without the state that balances experts, which a new way of balancing starts afresh."""
        return {name: spec for name, spec in table.items() if not spec.buffer or name in config.base_parameters}

    if saved_tensors(without_balancing(checkpoint.parameters)) != saved_tensors(without_balancing(config.parameters)):
        fix = "Undo the change, or start a new run, whose model.source may be this one"
        listed = _listed(changes) or "lora or model.freeze differ"
        raise InputError(f"{trained} ({listed}), and its tensors do not fit this model. {fix}")


def _no_phase(trained: str, changes: Sequence[RecipeChange]) -> InputError:
    return InputError(
        f"{trained} ({_listed(changes)}). Undo the change, change run.dir, or continue anyway with "
        "--accept-changes. No phase can make that change, so the run's recipe would no longer replay it"
    )


def _not_accepted(trained: str, changes: Sequence[RecipeChange], checkpoint: StoredCheckpoint) -> InputError:
    return InputError(
        f"{trained} ({_listed(changes)}). Undo the change, change run.dir, or add --accept-changes to make "
        f"it a phase from iteration {checkpoint.iteration + 1}"
    )


def _changes_that_are_no_phase(asked: PreparedRun, checkpoint: StoredCheckpoint) -> list[RecipeChange]:
    before = checkpoint.about["identity"]
    now = asked.identity
    lasting = (key for key in {**before, **now} if key.startswith(_OPTIMISER) or not key.startswith(_IN_THE_HISTORY))
    keys = [key for key in lasting if before.get(key) != now.get(key)]
    if None in (before.get("data.overlong"), now["data.overlong"]):  # on one side, no record was too long
        keys = [key for key in keys if key != "data.overlong"]
    if (version := "data.selection_version") in before:  # another length or source may make it matter, or cease to
        is_other = selection_version_of(checkpoint.about) != (asked.recipe.data.selection_version or SELECTION_VERSION)
        keys = [key for key in keys if key != version or is_other]
    # Where only the data is being looked at, no model's weights have been read.
    unread = {named.key for named in named_inputs(asked.recipe) if named.content == "model" and not now.get(named.key)}
    keys = [key for key in keys if key not in unread]
    described = {key: input_key.difference for key, input_key in INPUT_KEYS.items() if input_key.difference}
    changes = changes_between(before, {key: now.get(key) for key in keys})
    return [replace(change, wording=described.get(change.key, change.wording)) for change in changes]


def _documents_differ(asked: PreparedRun, checkpoint: StoredCheckpoint) -> str:
    text = "the documents, the tokenizer or the chat template differ"
    if any(corpus.held_apart for corpus in asked.data.corpora):
        text += ", or data.validation keeps other documents out of training"
    if checkpoint.about["reading_version"] >= reading_version(asked.data.codec):
        return text
    found = (
        each for corpus in asked.data.corpora for key in ("used_fields", "notes") for each in corpus.description[key]
    )
    names = sorted({name for name in found if name.casefold() not in _ALWAYS_READ})
    listed = ", ".join(names) or "the context that each answer is trained after"
    return f"{text}, or an earlier Packtrain read them differently, without: {listed}"


def _skipped(asked: Recipe, history: History, stored: Recipe | None) -> list[tuple[int, int]]:
    """Return the ranges of iterations that the run has passed over, or that the asked or stored recipe will skip."""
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
