"""From a recipe to a plan of samples and a report of what they hold."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packtrain.data.cache import cache_root
from packtrain.data.corpus import Corpus, CorpusBuilder, Progress, Tokenizing
from packtrain.data.order import Mixture
from packtrain.data.packing import pack
from packtrain.data.samples import DataPlan, Packing
from packtrain.data.sources import list_inputs
from packtrain.data.tokenizer import Codec, load_codec
from packtrain.errors import InputError
from packtrain.recipe.model_files import tokenizer_folder
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.sections import Source


@dataclass(frozen=True)
class PreparedData:
    root: Path
    plan: DataPlan
    codec: Codec
    corpora: list[Corpus]  # of the training sources
    iterations: int
    report: dict[str, Any]
    identity: dict[str, Any]  # what decides the samples, by the recipe key that a user would change


def prepare_data(
    recipe: Recipe, vocab_size: int, tokenizing: Tokenizing | None = None, progress: Progress = lambda *_: None
) -> PreparedData:
    if recipe.data.cache and "://" in recipe.data.cache:
        raise InputError("data.cache must be a local folder; nodes fetch what they lack from the run's folder")
    root = cache_root(recipe.data.cache)
    try:
        return _prepare(recipe, vocab_size, root, tokenizing or Tokenizing(), progress)
    except OSError as error:
        raise InputError(f"the token cache {root} cannot be written ({error}); free space or set data.cache") from None


def _prepare(recipe: Recipe, vocab_size: int, root: Path, tokenizing: Tokenizing, progress: Progress) -> PreparedData:
    data = recipe.data
    held_out, separate = (0.0, data.validation) if isinstance(data.validation, tuple) else (data.validation, ())
    named = [(f"data.sources.{index}", source) for index, source in enumerate(data.sources)]
    named += [(f"data.validation.{index}", source) for index, source in enumerate(separate)]
    inputs = [list_inputs(key, source, root) for key, source in named]  # every path is checked before any slow work
    codec = load_codec(tokenizer_folder(recipe.model), data.chat_template, root, recipe.model.add_tokens)
    vocab_size = max([vocab_size, *(number + 1 for number in codec.new_ids)])
    builder = CorpusBuilder(root, codec, data.broken == "skip", tokenizing, progress)
    corpora = []
    for (key, source), files in zip(named, inputs, strict=True):
        corpora.append(builder.open(source, files))
        _check(key, source, corpora[-1], vocab_size)

    def packed(corpus: Corpus, share: tuple[float, float]) -> tuple[Packing, dict[str, Any]]:
        folder, counts = pack(corpus, data.seq_len, share, data.overlong)
        return Packing(folder.name, tuple(key for key, _ in corpus.description["parts"]), counts["samples"]), counts

    training, apart = corpora[: len(data.sources)], corpora[len(data.sources) :]
    train = [packed(corpus, (held_out, 1.0)) for corpus in training]
    validation = [packed(corpus, (0.0, held_out or 1.0)) for corpus in (training if held_out else apart)]
    for (key, source), (packing, counts) in zip(named, train, strict=False):
        if not packing.samples:
            cause = "raise data.seq_len" if counts["dropped"] else "lower data.validation, or add documents"
            raise InputError(f"{key}: no document of {source.name} is left to train on; {cause}")

    stated = [source.weight for source in data.sources]
    sizes = [packing.samples for packing, _ in train]
    weights = sizes if stated.count(None) == len(stated) else [1.0 if weight is None else weight for weight in stated]
    scored = _capped([packing for packing, _ in validation], recipe.train.validate_samples)
    plan = DataPlan(recipe.seed, data.seq_len, tuple(packing for packing, _ in train), tuple(weights), scored)
    iterations = _iterations(recipe, sum(size for size, weight in zip(sizes, weights, strict=True) if weight))
    drawn = Mixture(weights).counts(iterations * recipe.batch.global_size)
    shares = [weight / sum(weights) for weight in weights]
    each_source = zip(data.sources, training, train, shares, drawn, strict=True)
    report = {
        "cache": str(root),
        "seq_len": data.seq_len,
        "iterations": iterations,
        "sources": [
            _source_report(source, corpus, counts, data.seq_len) | _use(counts, share, count)
            for source, corpus, (_, counts), share, count in each_source
        ],
        "validation": {key: sum(counts[key] for _, counts in validation) for key in ("documents", "tokens", "samples")}
        if data.validation
        else None,
    }
    identity = {
        "data.sources": [corpus.description["digest"] for corpus in training],
        "data.sources.weight": [round(share, 12) for share in shares],
        "data.seq_len": data.seq_len,
        "data.validation": held_out,
        "data.overlong": data.overlong if any(c["truncated"] + c["dropped"] for _, c in train) else None,
    }
    return PreparedData(root, plan, codec, training, iterations, report, identity)


def _check(key: str, source: Source, corpus: Corpus, vocab_size: int) -> None:
    description = corpus.description
    if not description["documents"]:
        skipped = ", ".join(f"{count} {why}" for why, count in description["skipped"].items())
        why = _first_broken(corpus) or (f"skipped: {skipped}" if skipped else "it is empty")
        raise InputError(f"{key}: {source.name} has no documents to train on; {why}")
    largest, file, row = description["largest"]
    if largest >= vocab_size:
        raise InputError(
            f"{corpus.origin(file, row)}: token id {largest} is beyond the model's vocabulary of {vocab_size}; "
            f"use the model's own tokenizer, or set model.config.vocab_size to at least {largest + 1}"
        )


def _first_broken(corpus: Corpus) -> str | None:
    first = corpus.description["first_broken"]
    return f"{corpus.origin(first[0], first[1])}: {first[2]}" if first else None


def _capped(packings: list[Packing], limit: int | None) -> tuple[Packing, ...]:
    """Each source's first samples, in proportion. They are in the order of a hash, so these are a fair draw."""
    sizes = [packing.samples for packing in packings]
    if limit is None or sum(sizes) <= limit:
        return tuple(packings)
    return tuple(replace(each, samples=n) for each, n in zip(packings, Mixture(sizes).counts(limit), strict=True))


def _iterations(recipe: Recipe, epoch_samples: int) -> int:
    train, size = recipe.train, recipe.batch.global_size
    if train.epochs:
        return max(1, math.ceil(round(train.epochs * epoch_samples / size, 9)))
    return train.iterations or -(-(train.tokens or 1) // (size * recipe.data.seq_len))


def _source_report(source: Source, corpus: Corpus, counts: dict[str, Any], seq_len: int) -> dict[str, Any]:
    description = corpus.description
    mean = description["tokens"] / description["documents"]
    return {
        "name": source.name,
        **{key: description[key] for key in ("format", "shapes", "unused_fields", "notes")},
        "files": len(corpus.inputs),
        **{key: counts[key] for key in ("documents", "tokens", "samples", "truncated")},
        "lengths": {"min": description["shortest"], "mean": round(mean, 1), "max": description["longest"]},
        "padding": 1 - counts["tokens"] / (counts["samples"] * seq_len),
        "duplicates": description["duplicates"],
        "skipped": description["skipped"] | ({"overlong": counts["dropped"]} if counts["dropped"] else {}),
        "first_broken": _first_broken(corpus),
    }


def _use(counts: dict[str, Any], share: float, drawn: int) -> dict[str, Any]:
    epochs = drawn / counts["samples"]
    return {"share": share, "epochs": epochs, "tokens_in_run": round(epochs * counts["tokens"])}
