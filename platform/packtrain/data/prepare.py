"""From a recipe to a plan of samples and a report of what they hold."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from packtrain.data.cache.access import Cache
from packtrain.data.cache.checksums import DamagedCache
from packtrain.data.cache.corpus import SELECTION_VERSION, Corpus, CorpusBuilder, ReportProgress
from packtrain.data.cache.files import cache_root, key_of, listed_keys
from packtrain.data.cache.image_store import ImageImporter, store_in
from packtrain.data.cache.reading import Tokenizing
from packtrain.data.cache.token_files import disk_budget
from packtrain.data.documents.sources import list_inputs
from packtrain.data.documents.tokenizer import Codec, codec_of
from packtrain.data.order.plan import DataPhase, DataPlan, Standing
from packtrain.data.order.planning import Planner
from packtrain.data.order.selection import holds_out_records, packs_records_together
from packtrain.data.prompt_sets import PromptPlanner, PromptSet, read_prompt_set
from packtrain.data.step_source import step_source_of
from packtrain.errors import InputError
from packtrain.recipe.cadence import Cadence
from packtrain.recipe.data import Source, SourceWithNumbers
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.running import ENDLESS
from packtrain.storage.location import make_room_for_open_files
from packtrain.text.progress import Task

_FEW_SOURCES = 100
_HELD_OUT_COUNTS = ("documents", "tokens", "samples", "truncated", "dropped")


@dataclass(frozen=True)
class PreparedData:
    root: Path
    plan: DataPlan
    codec: Codec
    corpora: list[Corpus]  # of the training sources
    lengths: dict[int, int]  # by the first iteration of each phase, the run's length as that phase has it
    report: dict[str, Any]
    identity: dict[str, Any]  # what decides the samples and no phase can change, by recipe key
    planner: Planner
    anchor: Standing | None
    last_step: int = ENDLESS  # the last iteration that the step source has a step for

    @property
    def length(self) -> int:
        """The run's length in iterations, as the recipe has it."""
        return self.lengths[max(self.lengths)]

    @property
    def iterations(self) -> int:
        return min(self.length, self.last_step)

    @property
    def cadence(self) -> Cadence:
        return self.planner.cadence(self.length)

    @property
    def digests(self) -> list[str]:
        """For each training source, a hash of the documents that it contributes."""
        corpus_digests = (corpus.description["digest"] for corpus in self.corpora)
        left_out = (source["in_validation_checksum"] for source in self.report["sources"])
        return [
            key_of(digest, checksum) if checksum else digest
            for digest, checksum in zip(corpus_digests, left_out, strict=True)
        ]

    @property
    def all_corpora(self) -> list[Corpus]:
        """The corpora that the ranks read from the token cache."""
        return [each for each in (*self.corpora, *self.planner.apart) if not isinstance(each, PromptSet)]

    def files(self) -> list[str]:
        """Return the files that a rank reads, relative to the cache's root or the store's."""
        tables = [f"packings/{key}/{name}" for key in self.plan.packings() for name in ("entries", "starts", "parts")]
        parts = {f"parts/{key}.npy" for corpus in self.all_corpora for key in listed_keys(corpus.file("parts"))}
        return [*tables, *sorted(parts)]

    def publish(self) -> None:
        for corpus in self.all_corpora:
            corpus.publish()
        for key in self.plan.packings():
            self.all_corpora[0].cache.publish(f"packings/{key}", self.planner.counts[key])
        for corpus in self.all_corpora:
            corpus.cache.publishes = True

    def withdraw(self) -> None:
        for name in (*(each.name for each in self.all_corpora), *(f"packings/{key}" for key in self.planner.counts)):
            self.all_corpora[0].cache.withdraw(name)


def prepare_data(
    recipe: Recipe,
    vocab_size: int,
    tokenizing: Tokenizing | None = None,
    progress: ReportProgress = lambda *_: None,
    pairs: bool = False,
    fields: tuple[str, ...] = (),
    prefix_limit: int | None = 0,
) -> PreparedData:
    """Tokenise and pack the recipe's sources, and plan the run's samples.

    `pairs` says whether the objective trains on preference pairs, and `fields` names the numbers that it reads.
    `prefix_limit` is as `ModelConfig.prefix_limit`, for all models that will compute the samples.
    """
    if recipe.data.cache and "://" in recipe.data.cache:
        raise InputError("data.cache must be a local folder; a shared folder or a bucket goes in data.store")
    root = cache_root(recipe.data.cache)
    try:
        with Task("preparing the data"):
            return _prepare(recipe, vocab_size, root, tokenizing or Tokenizing(), progress, pairs, fields, prefix_limit)
    except DamagedCache as error:
        raise InputError(f"{error}; run the command again, which makes it anew") from None
    except OSError as error:
        raise InputError(
            f"the token cache {root}, or the token store in {'data.store' if recipe.data.store else 'run.dir'}, "
            f"cannot be written ({error}); check the paths, their access and their free space"
        ) from None


def _cache(recipe: Recipe, root: Path, fills_the_store: bool, source_bytes: int) -> Cache:
    if not (store := store_in(recipe.data.store or recipe.run.dir)):
        return Cache(root)
    publishes = fills_the_store and bool(recipe.data.store or not store.folder.is_local)
    return Cache(root, store, publishes, not publishes or source_bytes <= disk_budget(recipe.data.disk_budget_gb, root))


def importer_beside_the_corpus(recipe: Recipe, codec: Codec, root: Path) -> ImageImporter | None:
    """Return the importer for the images of tasks and of a `Trainer`'s rows, or None if the model reads none."""
    cache = Cache(root, store_in(recipe.data.store or recipe.run.dir))
    return ImageImporter(cache, codec.images.most_pixels, publishes=True) if codec.images else None


def _prepare(
    recipe: Recipe,
    vocab_size: int,
    root: Path,
    tokenizing: Tokenizing,
    progress: ReportProgress,
    pairs: bool,
    fields: tuple[str, ...],
    prefix_limit: int | None,
) -> PreparedData:
    data = recipe.data
    if recipe.rollouts:
        codec = codec_of(recipe, root)
        size = max([vocab_size, *(number + 1 for number in codec.new_ids)])
        sets = [read_prompt_set(key, each, recipe, codec, size, root) for key, each in recipe.sources_by_key().items()]
        return plan_data(recipe, root, codec, PromptPlanner(recipe, sets, ()), None)
    named = {key: source_for_objective(key, each, pairs, fields) for key, each in recipe.sources_by_key().items()}
    # Every path is checked before any slow work.
    inputs = [list_inputs(key, source, root, recipe.defaults_version) for key, source in named.items()]
    if len(named) > _FEW_SOURCES and not make_room_for_open_files(len(named)):  # each is claimed with an open file
        raise InputError(
            f"the recipe's {len(named):,} sources are more than this process may keep open; raise `ulimit -Hn`, or "
            "join those of one weight with a glob"
        )
    codec = codec_of(recipe, root)
    vocab_size = max([vocab_size, *(number + 1 for number in codec.new_ids)])
    cache = _cache(recipe, root, tokenizing.fills_the_store, sum(file.size for files in inputs for file in files))
    builder = CorpusBuilder(cache, codec, data.broken == "skip", tokenizing, progress)
    training = list[Corpus]()
    apart = list[Corpus]()
    version = data.selection_version or SELECTION_VERSION
    for (key, source), files in zip(named.items(), inputs, strict=True):
        corpus = builder.open(source, files)
        check_corpus(key, source, corpus, vocab_size)
        corpus = replace(corpus, selection_version=version, prefix_limit=prefix_limit)
        (apart if key.startswith("data.validation") else training).append(corpus)
    if recipe.defaults_version > 1:
        training = [replace(corpus, held_apart=tuple(apart)) for corpus in training]
    for corpus in (*training, *apart) if cache.publishes else ():
        corpus.publish()
    return plan_data(recipe, root, codec, Planner(recipe, training, apart), None)


def source_for_objective(key: str, source: Source, pairs: bool, fields: tuple[str, ...] = ()) -> Source:
    if not pairs and (source.format == "pairs" or source.columns.get("chosen") or source.columns.get("rejected")):
        raise InputError(
            f"{key} is read as preference pairs, which this objective cannot train; add objective.kind: dpo"
        )
    if pairs and (source.field or source.format == "text"):
        raise InputError(f"{key}: this objective trains on preference pairs; name their fields with `columns` alone")
    source = source.model_copy(update={"format": "pairs"}) if pairs else source
    return SourceWithNumbers.model_construct(**dict(source), numbers=fields) if fields else source


class _Span(NamedTuple):
    """A phase, as far as the run goes in it."""

    phase: DataPhase
    dealt: list[int]  # samples, by source
    samples: int


def plan_data(recipe: Recipe, root: Path, codec: Codec, planner: Planner, anchor: Standing | None) -> PreparedData:
    """Plan the run's samples from corpora that are already tokenised, and report on them.

    `anchor` is where a run stood after a change that its recipe does not describe. The plan begins there.
    """
    data = recipe.data
    training = list(planner.training)
    plan, lengths = planner.plan(anchor)
    iterations = lengths[max(lengths)]
    held = [planner.counts[packing.key] for packing in planner.validation(recipe.at(plan.phases[0].start))]
    spans = plan.spans(max(iterations, plan.phases[0].start))
    dealt = [_Span(phase, phase.counts(last), (last + 1 - phase.start) * phase.global_size) for phase, last in spans]
    report: dict[str, Any] = {
        "cache": str(root),
        "seq_len": plan.phases[0].seq_len,
        "iterations": iterations,
        "sources": [_source_report(planner, source, corpus, dealt) for source, corpus in enumerate(training)],
        "validation": {key: sum(counts[key] for counts in held) for key in _HELD_OUT_COUNTS}
        if data.validation
        else None,
        "phases": [_phase_report(phase, last) for phase, last in spans if training],
        "unreached_phases": [start for start in planner.recipes if start not in lengths],
    }
    if report["validation"]:
        report["validation"]["sources"] = [_what_was_passed_over(corpus) for corpus in planner.apart]
    packed = [planner.counts[packing.key] for phase in plan.phases for packing in phase.train if packing.samples]
    splits_records = any(holds_out_records(corpus, (planner.held_out, 1.0)) for corpus in training)
    identity: dict[str, Any] = {
        "data.validation": planner.held_out,
        "data.overlong": recipe.overlong if any(each["truncated"] + each["dropped"] for each in packed) else None,
        "data.selection_version": 2 if splits_records or any(each.get("equal") for each in packed) else None,
    }
    if any(map(packs_records_together, training)):
        identity["data.selection_version"] = 3
    identity |= step_source_of(recipe).identity(codec)
    return PreparedData(root, plan, codec, training, lengths, report, identity, planner, anchor)


def check_corpus(key: str, source: Source, corpus: Corpus, vocab_size: int) -> None:
    description = corpus.description
    if not description["documents"]:
        skipped = ", ".join(f"{count} {why}" for why, count in description["skipped"].items())
        why = _first_broken(corpus) or (f"skipped: {skipped}" if skipped else "it is empty")
        raise InputError(f"{key}: {source.origin} has no documents to train on; {why}")
    largest, file, row = description["largest"]
    if largest >= vocab_size:
        raise InputError(
            f"{corpus.origin(file, row)}: token id {largest} is beyond the model's vocabulary of {vocab_size}; "
            f"use the model's own tokenizer, or set model.config.vocab_size to at least {largest + 1}"
        )


def _first_broken(corpus: Corpus) -> str | None:
    first = corpus.description["first_broken"]
    return f"{corpus.origin(first[0], first[1])}: {first[2]}" if first else None


def _what_was_passed_over(corpus: Corpus) -> dict[str, Any]:
    about = {key: corpus.description[key] for key in ("unused_fields", "notes", "skipped")}
    return {"name": corpus.description["source"], **about, "first_broken": _first_broken(corpus)}


def _phase_report(phase: DataPhase, last: int) -> dict[str, Any]:
    shares = [phase.shares.get(source, 0.0) for source in range(len(phase.weights))]
    sizes = {"global_size": phase.global_size, "seq_len": phase.seq_len}
    return {"first": phase.start, "last": last, **sizes, "shares": shares}


def _source_report(planner: Planner, source: int, corpus: Corpus, spans: list[_Span]) -> dict[str, Any]:
    """Return the report on one source. Its samples are described at the first length that it is trained at."""
    used = [(phase, dealt) for phase, dealt, _ in spans if source in phase.shares]
    seq_len = (used or spans[::-1])[0][0].seq_len
    counts = planner.counts[planner.whole(source, seq_len).key]
    description = corpus.description
    computed = counts.get("computed_tokens", counts["tokens"])
    mean = description["tokens"] / description["documents"]
    samples = {span.phase.start: span.samples for span in spans}
    total = sum(samples.values())
    epochs = [(dealt[source] / phase.train[source].samples, phase.train[source]) for phase, dealt in used]
    return {
        "name": planner.sources[source].name or planner.sources[source].origin,
        **{key: description[key] for key in ("format", "shapes", "unused_fields", "notes")},
        "files": len(corpus.inputs),
        **{key: counts[key] for key in ("documents", "tokens", "samples", "truncated")},
        **{key: counts.get(key, 0) for key in ("in_validation", "in_validation_checksum")},
        "seq_len": seq_len,
        "lengths": {"min": description["shortest"], "mean": round(mean, 1), "max": description["longest"]},
        "computed_tokens": computed,
        "padding": 1 - computed / (counts["samples"] * seq_len),
        "duplicates": description["duplicates"],
        "skipped": description["skipped"] | ({"overlong": counts["dropped"]} if counts["dropped"] else {}),
        "first_broken": _first_broken(corpus),
        "share": sum(phase.shares[source] * (samples[phase.start] / total) for phase, _ in used),
        "epochs": sum(share for share, _ in epochs),
        "tokens_in_run": round(sum(share * planner.counts[packing.key]["tokens"] for share, packing in epochs)),
    }
