"""A quick look at a source: the first records of its first files, read as a run would read them."""

from __future__ import annotations

import itertools
import tempfile
from dataclasses import replace
from pathlib import Path

from packtrain.data.cache.access import Cache
from packtrain.data.cache.corpus import CorpusBuilder
from packtrain.data.cache.image_store import folder_of
from packtrain.data.cache.reading import Tokenizing
from packtrain.data.documents.sources import list_inputs
from packtrain.data.documents.tokenizer import Codec, load_codec
from packtrain.data.prepare import check_corpus, source_for_objective
from packtrain.plugins.objectives import ObjectiveCode
from packtrain.recipe.data import Source
from packtrain.recipe.recipe import Recipe

FILES = 8
RECORDS = 200
_ANY_ID = 1 << 32


def check_first_records(
    key: str, source: Source, tokenizer: tuple[Codec, int] | None, recipe: Recipe, objective: ObjectiveCode
) -> None:
    """Read a source's first records as a run would, and raise for any that it would refuse.

    `tokenizer` comes with the model's vocabulary size. Without it, only the records' shapes are checked.
    """
    source = source_for_objective(key, source, objective.pairs, objective.fields)
    plain = source
    with tempfile.TemporaryDirectory() as scratch:
        inputs = list_inputs(key, source, Path(scratch), recipe.defaults_version, most_files=FILES + 1)
        heads = [list(itertools.islice(each.records(), RECORDS)) for each in inputs[:FILES]]
        is_whole = len(inputs) <= FILES and all(len(records) < RECORDS for records in heads)
        if inputs and tokenizer and tokenizer[0].images:  # the shortened inputs no longer know their folder
            source = source.model_copy(update={"image_folder": str(folder_of(inputs[0], source))})
            heads = [
                head
                for head, each in zip(heads, inputs, strict=False)
                if folder_of(each, plain) == folder_of(inputs[0], plain)
            ]
        shortened = [
            replace(each, records=records.__iter__, location=None) for each, records in zip(inputs, heads, strict=False)
        ]
        codec, vocab_size = tokenizer or (load_codec(None, "chatml", Path(scratch)), _ANY_ID)
        builder = CorpusBuilder(
            Cache(Path(scratch)), codec, recipe.data.broken == "skip", Tokenizing(), lambda *_: None
        )
        corpus = builder.open(source, shortened)
        if corpus.description["documents"] or is_whole:
            check_corpus(key, source, corpus, vocab_size)
