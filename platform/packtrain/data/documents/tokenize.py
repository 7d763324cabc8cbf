"""Tokenising one part: a few megabytes of documents. A pure function, so it can run on any node."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from packtrain.data.documents.chat import ChatRenderer, Rendered
from packtrain.data.documents.control_tokens import Encoded, encode_rendered, has_placeholders
from packtrain.data.documents.marks import REJECTED, UNTRAINED, sides_of_pair
from packtrain.data.documents.records import Conversation, MaskedTokens, Numbers, Pair
from packtrain.data.documents.template import TemplateMismatch
from packtrain.data.documents.tokenizer import Codec
from packtrain.data.images.codec import ImageCodec
from packtrain.data.images.decoding import BadImage
from packtrain.data.images.marks import images_of
from packtrain_models.image_marks import is_image

SUMMARY = np.dtype([("hash", "<u8"), ("length", "<u4"), ("first_target", "<u4"), ("largest", "<u4")])
_SLICE = 1 << 19  # characters given to the tokenizer at once; its results take 100 times the text's memory
_SEVERAL_ANSWERS = (
    "a side of the pair has several answers, and the chat template rewrites the earlier ones; give each side one answer"
)


@dataclass
class TokenizingFindings:
    """What tokenising learnt beside the tokens."""

    problems: dict[int, str] = field(default_factory=dict)  # by record
    records: list[int] | None = None  # of each document, where a record may give several
    notes: list[str] = field(default_factory=list)
    end_tokens: list[int] = field(default_factory=list)  # the special ones that answers end with


@dataclass(frozen=True)
class TokenizedPart:
    tokens: np.ndarray  # every document's, end to end; where there are numbers, [tokens, 1 + numbers] with their bits
    summaries: np.ndarray  # one a document; first_target is 0 where nothing is trained
    findings: TokenizingFindings


def encode(codec: Codec, documents: list[Any]) -> tuple[list[np.ndarray], TokenizingFindings]:
    """Tokenise documents that are all pairs, all conversations, or all neither."""
    kind = type(documents[0])
    findings = TokenizingFindings()
    encoder = _pairs if kind is Pair else _conversations if kind is Conversation else _texts
    return encoder(codec, documents, findings), findings


def tokenize(codec: Codec, documents: list[Any], numbers: Sequence[Numbers] = ()) -> TokenizedPart:
    """Tokenise the documents of one part. `numbers` has the objective's fields for each record, or is empty."""
    encoded, findings = encode(codec, documents)
    are_pairs = isinstance(documents[0], Pair)
    flags = UNTRAINED | REJECTED if are_pairs else UNTRAINED
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    tokens = np.concatenate(encoded)
    largest = tokens.max(initial=0)
    summaries = np.zeros(len(encoded), SUMMARY)
    summaries["hash"] = [xxhash.xxh3_64_intdigest(ids.data) for ids in encoded]
    summaries["length"] = lengths
    starts = (lengths.cumsum() - lengths)[lengths > 0]
    may_have_images = codec.images and (are_pairs or isinstance(documents[0], Conversation))
    in_vocabulary = np.where(is_image(tokens), 0, tokens) if may_have_images else tokens
    summaries["largest"][lengths > 0] = np.maximum.reduceat(in_vocabulary & ~flags, starts) if len(starts) else 0
    summaries["first_target"] = [_first_target(ids) for ids in encoded] if largest >= UNTRAINED else lengths > 1
    if are_pairs:  # the later of the two, since a truncated pair must keep something of each answer
        firsts = ([_first_target(side) for side in sides_of_pair(ids)] for ids in encoded)
        summaries["first_target"] = [max(each) if all(each) else 0 for each in firsts]
    if not numbers:
        return TokenizedPart(tokens if largest >> 16 else tokens.astype(np.uint16), summaries, findings)
    records = findings.records or range(len(encoded))
    tables = [_ids_with_numbers(ids, numbers[record]) for ids, record in zip(encoded, records, strict=True)]
    summaries["hash"] = [xxhash.xxh3_64_intdigest(table.tobytes()) for table in tables]
    return TokenizedPart(np.concatenate(tables), summaries, findings)


def _ids_with_numbers(ids: np.ndarray, numbers: Numbers) -> np.ndarray:
    return np.stack([ids, *(np.broadcast_to(each, ids.shape).view(np.uint32) for each in numbers.values())], 1)


def _first_target(ids: np.ndarray) -> int:
    targets = np.flatnonzero(ids[1:] < UNTRAINED)
    return int(targets[0]) + 1 if len(targets) else 0


def _slices(texts: list[str]) -> list[list[str]]:
    slices: list[list[str]] = []
    room = 0
    for text in texts:
        if room <= 0:
            slices.append([])
            room = _SLICE
        slices[-1].append(text)
        room -= len(text)
    return slices


def _texts(codec: Codec, documents: list[Any], findings: TokenizingFindings) -> list[np.ndarray]:
    """Tokenise plain texts, with what the tokenizer adds (a BOS, say) and one end token. Token ids stay as they are."""
    texts = [each for each in documents if isinstance(each, str)]
    eos = codec.eos
    two_bos = [codec.added_bos] * 2
    if codec.is_bytes:
        lists: Any = (list(text.encode()) for text in texts)
    else:
        lists = (each.ids for some in _slices(texts) for each in codec.tokenizer.encode_batch_fast(some))

    def finished(ids: list[int]) -> np.ndarray:
        if ids[:2] == two_bos:
            ids = ids[1:]
            findings.notes = ["one BOS for a text that has its own"]
        return np.array(ids if eos is None or ids[-1:] == [eos] else [*ids, eos], np.uint32)

    return [
        finished(next(lists)) if isinstance(each, str) else each.tokens if isinstance(each, MaskedTokens) else each
        for each in documents
    ]


def _conversations(codec: Codec, conversations: list[Conversation], findings: TokenizingFindings) -> list[np.ndarray]:
    renderers: dict[bool, ChatRenderer] = {}

    def render(conversation: Conversation) -> list[Rendered]:
        if (has_tools := "tools" in conversation.variables) not in renderers:
            renderers[has_tools] = ChatRenderer(codec, has_tools)
        return renderers[has_tools](conversation)

    documents: list[tuple[int, Rendered, bool]] = []  # a record, a document, and whether it is ended as a text is
    image_ids: dict[int, np.ndarray] = {}  # by the number of a document that has images
    for index, each in enumerate(conversations):
        is_completion = each.as_plain_text == "without a template" and not codec.template
        is_completion = is_completion and not (codec.images and images_of(each.messages))
        try:
            found = (
                [_render_without_template(each)] if is_completion or each.as_plain_text == "always" else render(each)
            )
            if codec.images and images_of(each.messages):
                found, marked = _with_images(codec.images, each, found)
                image_ids |= dict(enumerate(marked, len(documents)))
        except (TemplateMismatch, BadImage) as error:
            findings.problems[index] = str(error)
            found = []
        if is_completion:
            found = [Rendered(codec.without_space_after_the_end(text), spans) for text, spans in found]
        documents += [(index, document, is_completion) for document in found or [Rendered("", [])]]
    findings.records = [index for index, _, _ in documents]
    findings.notes = sorted({note for renderer in renderers.values() for note in renderer.notes})
    result: list[np.ndarray] = []
    # A template writes the BOS if the model wants one, so there the tokenizer adds nothing.
    for as_text, group in itertools.groupby(documents, key=lambda each: each[2]):
        rendered = [document for _, document, _ in group]
        slices = _slices(["" if has_placeholders(document.text) else document.text for document in rendered])
        encodings = (each for some in slices for each in codec.tokenizer.encode_batch(some, add_special_tokens=as_text))
        for encoding, document in zip(encodings, rendered, strict=True):
            is_shielded = has_placeholders(document.text)
            encoded = encode_rendered(codec, *document) if is_shielded else Encoded.of(encoding, document.spans)
            if codec.images and len(result) in image_ids:
                try:
                    encoded = encoded._replace(ids=codec.images.marked(encoded.ids, image_ids[len(result)]))
                except BadImage as error:
                    findings.problems[findings.records[len(result)]] = str(error)
                    encoded = Encoded(encoded.ids[:0], [], [])
            result.append(_ids_with_untrained_flags(codec, encoded, as_text))
    findings.end_tokens = _end_tokens(codec, result)
    return result


def _with_images(
    images: ImageCodec, conversation: Conversation, documents: list[Rendered]
) -> tuple[list[Rendered], list[np.ndarray]]:
    """Return a conversation's documents with the processor's text for each image, and each one's marked ids."""
    every = images_of(conversation.messages)
    expanded = []
    for document in documents:
        answer = conversation.trained[-1 if document is documents[-1] else 0]
        least = len(images_of(conversation.messages[:answer]))
        expanded.append(images.expanded(*images.with_marks(*document, every, least)))
    return [Rendered(text, spans) for text, spans, _ in expanded], [each.ids for each in expanded]


def _pairs(codec: Codec, pairs: list[Pair], findings: TokenizingFindings) -> list[np.ndarray]:
    """Tokenise each preference pair as one document: its two conversations, one after the other."""
    each_side = TokenizingFindings()
    encoded = _conversations(codec, [side for pair in pairs for side in (pair.chosen, pair.rejected)], each_side)
    findings.notes = each_side.notes
    findings.end_tokens = each_side.end_tokens
    findings.problems = {index // 2: problem for index, problem in each_side.problems.items()}
    sides: list[list[np.ndarray]] = [[] for _ in pairs]
    for index, ids in zip(each_side.records or (), encoded, strict=True):
        sides[index // 2].append(ids)
    documents = []
    for index, found in enumerate(sides):
        if len(found) > 2:
            findings.problems.setdefault(index, _SEVERAL_ANSWERS)
        if index in findings.problems or not all(map(len, found)):
            documents.append(np.zeros(0, np.uint32))
        else:
            documents.append(np.concatenate(found))
            documents[-1][len(found[0])] |= UNTRAINED | REJECTED
    return documents


def _render_without_template(conversation: Conversation) -> Rendered:
    contents = [message["content"] for message in conversation.messages]
    edges = [0, *itertools.accumulate(map(len, contents))]
    return Rendered("".join(contents), [(edges[index], edges[index + 1]) for index in conversation.trained])


def _ids_with_untrained_flags(codec: Codec, encoded: Encoded, as_text: bool) -> np.ndarray:
    ids, offsets, spans = encoded
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    # A token is trained if some span begins before its end and reaches past its start.
    begins, reaches = np.array(sorted([(-1, -1), *spans]), np.int64).T
    trained = np.maximum.accumulate(reaches)[np.searchsorted(begins, np.maximum(ends, starts + 1)) - 1] > starts
    if as_text and codec.eos is not None:
        ids, trained = (ids[:-1], trained[:-1]) if ids[-1:].tolist() == [codec.eos] else (ids, trained)
        ids = np.append(ids, np.uint32(codec.eos))
        trained = np.append(trained, True)
    skip = int(ids[:2].tolist() == [codec.added_bos] * 2)
    return np.where(trained, ids, ids | UNTRAINED)[skip:]


def _end_tokens(codec: Codec, documents: list[np.ndarray]) -> list[int]:
    """Return the special tokens that the trained answers end with.

    A template's {% generation %} block may end with a line break after the end of the turn.
    """
    specials = codec.special_tokens.keys()
    endings: set[tuple[int, int]] = set()
    for ids in documents:
        last = np.flatnonzero((ids < UNTRAINED) & np.append(ids[1:] >= UNTRAINED, True)[: len(ids)])
        endings.update(zip(ids[last - 1].tolist(), ids[last].tolist(), strict=True))
    ends = {end if end in specials or codec.tokenizer.decode([end]).strip() else before for before, end in endings}
    return sorted(ends & specials)
