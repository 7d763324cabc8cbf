"""The data, in words: what a cache holds and what a batch says."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from packtrain.data.cache.image_store import stored_size
from packtrain.data.cache.token_files import TokenFiles
from packtrain.data.documents.tokenizer import Codec
from packtrain.data.order.samples import IGNORE, Rows
from packtrain.data.prepare import PreparedData
from packtrain.data.steps.rows import StepRows
from packtrain_models.image_marks import images_in

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, so that no document can steer the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def describe_data(report: dict[str, Any]) -> Iterator[str]:
    for source in report["sources"]:
        lengths = source["lengths"]
        unit = source["format"] if source["format"] in ("pairs", "prompts") else "documents"
        packed = f"; {source['samples']:,} samples of {source['seq_len']}, padding {source['padding']:.2%}"
        yield f"data: {printable(source['name'])} ({source['format']}, files: {source['files']})"
        yield (
            f"  {source['documents']:,} {unit}, {source['tokens']:,} tokens, lengths {lengths['min']:,} to "
            f"{lengths['max']:,} (mean {lengths['mean']:,}){packed * (unit != 'prompts')}"
        )
        yield (
            f"  {source['share']:.1%} of the run's samples: {source['tokens_in_run']:,} tokens, "
            f"{source['epochs']:.2f} epochs in {report['iterations']:,} iterations"
        )
        if source["shapes"]:
            yield f"  read from: {printable('; '.join(source['shapes']))}"
        yield from _passed_over(source)
        if source["computed_tokens"] < source["tokens"]:
            yield f"  computed: {source['computed_tokens']:,} tokens, since a conversation's answers share its history"
        if source["in_validation"]:
            yield f"  left out: {source['in_validation']:,} {unit} that data.validation has too"
        if source["truncated"]:
            yield f"  truncated: {source['truncated']:,} overlong records (data.overlong)"
        if source["duplicates"]:
            yield f"  duplicates: {source['duplicates']:,} documents are exact copies of others, and are kept"
    for phase in report["phases"] if len(report["phases"]) > 1 else ():
        shares = ", ".join(f"{share:.1%}" for share in phase["shares"])
        yield (
            f"phase: iterations {phase['first']:,} to {phase['last']:,}, {phase['global_size']} samples of "
            f"{phase['seq_len']} each; the sources' shares are {shares}"
        )
    for start in report["unreached_phases"]:
        yield f"warning: the run ends before the phase that starts at iteration {start:,}"
    if held := report["validation"]:
        yield f"validation: {held['documents']:,} documents, {held['tokens']:,} tokens, {held['samples']:,} samples"
        yield from describe_what_is_not_scored(held)
        if not held["samples"]:
            yield "  warning: nothing is held out, so no validation will run; raise data.validation"


def describe_what_is_not_scored(held: dict[str, Any]) -> Iterator[str]:
    """Describe the fields and records of the validation data that do not count in its loss."""
    if held["truncated"] or held["dropped"]:
        yield f"  overlong records: {held['truncated']:,} truncated, {held['dropped']:,} left out (data.overlong)"
    for source in held["sources"]:
        yield from _passed_over(source)


def _passed_over(source: dict[str, Any]) -> Iterator[str]:
    if source["unused_fields"]:
        yield f"  fields not used: {printable(', '.join(source['unused_fields']))}"
    yield from (f"  with {note}" for note in source["notes"])
    if source["skipped"]:
        yield "  skipped: " + ", ".join(f"{count:,} {why}" for why, count in source["skipped"].items())
    if source["first_broken"]:
        yield f"  first broken record: {printable(source['first_broken'])}"


def origins(data: PreparedData, rows: Rows) -> list[list[dict[str, Any]]]:
    return [
        [
            {key: value for key, value in each._asdict().items() if value is not None}
            | {"file": data.corpora[each.source].inputs[each.file].name}
            for each in row
        ]
        for row in rows.documents
    ]


def describe_batch(data: PreparedData, parts: Iterable[Rows]) -> Iterator[str]:
    """Yield the lines that show each row's documents, with their origins. Trained tokens stand between ⟦ and ⟧."""
    each_row = (
        (rows.seq_len, *row)
        for rows in parts
        for row in zip(rows.input_ids, rows.labels, rows.numbers, rows.documents, strict=True)
    )
    for number, (seq_len, ids, labels, numbers, documents) in enumerate(each_row):
        padding = max(seq_len - sum(each.length for each in documents), 0)
        yield f"== sample {number}" + (f" ({padding} tokens of padding)" if padding else "")
        for each in documents:
            end = each.start + each.length
            answer = f"{each.answer}, " if each.answer else ""
            origin = data.corpora[each.source].origin(each.file, each.row)
            trained_numbers = numbers[each.start : end][labels[each.start : end] != IGNORE]
            listed = _numbers(dict(zip(data.plan.fields, trained_numbers.T, strict=True)))
            yield f"-- {printable(origin)} ({answer}{each.length} tokens{listed})"
            # A token is trained where it is the label of the position before it.
            tokens = ids[each.start : end].tolist() + ([int(labels[end - 1])] if labels[end - 1] != IGNORE else [])
            trained = [False, *(labels[each.start : end] != IGNORE).tolist()]
            yield _marked(data.codec, tokens, trained, TokenFiles(data.root, data.plan.store, 0))


def describe_step(rows: StepRows, codec: Codec) -> Iterator[str]:
    """Yield the lines that show each row of a stored step."""
    numbers = {name: rows.by_document(values) for name, values in rows.numbers.items()}
    documents = zip(rows.rows, rows.by_document(rows.ids), rows.by_document(rows.is_trained), strict=True)
    for index, (row, ids, trained) in enumerate(documents):
        answer = ("chosen, ", "rejected, ")[index % 2] if rows.pairs else ""
        listed = _numbers({name: values[index][trained] for name, values in numbers.items()})
        yield f"-- row {row} ({answer}{len(ids)} tokens{listed})"
        yield _marked(codec, ids.tolist(), trained.tolist())


def _numbers(at_trained_tokens: Mapping[str, np.ndarray]) -> str:
    ranges = ((name, dict.fromkeys((each.min(), each.max()))) for name, each in at_trained_tokens.items() if len(each))
    return "".join(f", {printable(name)} {' to '.join(f'{end:.4g}' for end in ends)}" for name, ends in ranges)


def _marked(codec: Codec, tokens: list[int], trained: list[bool], files: TokenFiles | None = None) -> str:
    """Return the text of a document, with each image's key, size and tokens in the place of those tokens."""
    shown = ""
    done = 0
    for image in images_in(np.array(tokens, np.int64)):
        size = "{} x {} pixels, ".format(*stored_size(files, image.key)) if files else ""
        shown += _marked_text(codec, tokens[done : image.start], trained[done:])
        shown += f"⟨image {image.key[:8]}: {size}{image.tokens} tokens⟩"
        done = image.stop
    return shown + _marked_text(codec, tokens[done:], trained[done:])


def _marked_text(codec: Codec, tokens: list[int], trained: list[bool]) -> str:
    decode = codec.tokenizer.decode
    runs = itertools.groupby(zip(tokens, trained, strict=False), key=lambda pair: pair[1])
    pieces = ((marked, decode([token for token, _ in run], skip_special_tokens=False)) for marked, run in runs)
    return printable("".join(f"⟦{text}⟧" if marked else text for marked, text in pieces))
