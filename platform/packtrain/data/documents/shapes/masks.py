"""Token ids, and the fields beside them that say which are padding and which are trained."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from packtrain.data.documents.marks import UNTRAINED
from packtrain.data.documents.records import MAX_RECORD, TOO_LARGE, MaskedTokens, WrittenNumber
from packtrain.data.documents.shapes.fields import LOSS_MASKS, POSITIONS
from packtrain.data.documents.shapes.values import UnreadableValue, is_absent, parsed
from packtrain_models.config import IGNORE

MASK_PARTS = ("labels", "attention_mask", *LOSS_MASKS, *POSITIONS)


def token_ids(value: Any) -> np.ndarray:
    if len(value) > MAX_RECORD:
        raise UnreadableValue(TOO_LARGE)
    if isinstance(value, np.ndarray) or all(type(each) is int or isinstance(each, np.integer) for each in value):
        ids = np.asarray(value)
        if ids.ndim == 1 and ids.dtype.kind in "iu" and ids.min() >= 0 and ids.max() < 1 << 31:
            return ids.astype(np.uint32)
    raise UnreadableValue("the field holds a list that is neither messages nor token ids from 0 up")


def lists_beside(values: Mapping[str, Any], names: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the lists beside a record's token ids, by part. A single label beside them is a class, and no mask."""
    found = {}
    for part in MASK_PARTS:
        value = values.get(part)
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = parsed(value.lower(), f"the field {names[part]}")  # Python writes True and False
        if isinstance(value, list | np.ndarray) and not is_absent(value):
            is_numeric = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "biuf"
            if not is_numeric and not all(isinstance(each, int | float | np.number | WrittenNumber) for each in value):
                raise UnreadableValue(f"the field {names[part]} must be a list of numbers")
            found[part] = np.asarray(value, float).astype(float if part in LOSS_MASKS else int)
    return found


def apply_masks(ids: np.ndarray, lists: dict[str, np.ndarray], names: Mapping[str, Any]) -> np.ndarray | MaskedTokens:
    """Apply a record's masks to its token ids, and return the plain ids where nothing is masked.

    A token is trained only if every mask says so.
    """
    for part, values in lists.items():
        if len(values) != len(ids) and part not in ("seq_lengths", "cu_seqlens"):
            raise UnreadableValue(f"the field {names[part]} has {len(values)} values for {len(ids)} token ids")
        if part in ("attention_mask", *LOSS_MASKS) and not ((values == 0) | (values == 1)).all():
            raise UnreadableValue(
                f"the field {names[part]} holds values other than 0 and 1, which Packtrain cannot follow"
            )
    real = np.flatnonzero(lists.get("attention_mask", np.ones(len(ids))))
    if not len(real):
        return MaskedTokens(ids[:1] | UNTRAINED, (0, len(ids) - 1))
    if real[-1] - real[0] >= len(real):
        raise UnreadableValue(f"the field {names['attention_mask']} has a 0 between its 1s; pad at either end only")
    kept = slice(real[0], real[-1] + 1)
    _refuse_packed(lists, names, kept)
    trained = np.ones(len(real), bool)
    if "labels" in lists:
        trained = _labelled(ids[kept], lists["labels"][kept], names["labels"])
    for part in lists.keys() & set(LOSS_MASKS):
        trained &= lists[part][kept] == 1
    trained[0] = True  # it is never a target
    if trained.all() and len(real) == len(ids):
        return ids
    padding = int(real[0]), len(ids) - int(real[-1]) - 1
    return MaskedTokens(np.where(trained, ids[kept], ids[kept] | UNTRAINED), padding)


def _labelled(ids: np.ndarray, labels: np.ndarray, name: Any) -> np.ndarray:
    trained = labels != IGNORE
    wrong = np.flatnonzero(trained & (labels != ids))
    if len(wrong):
        if (labels[:-1] == ids[1:])[trained[:-1]].all():
            raise UnreadableValue(
                f"the field {name} is shifted by one; store each label at its own token, as Transformers does"
            )
        raise UnreadableValue(
            f"the field {name} holds {labels[wrong[0]]} at the token id {ids[wrong[0]]}; a label must be its token's "
            f"id, or {IGNORE}"
        )
    return trained


def _refuse_packed(lists: Mapping[str, np.ndarray], names: Mapping[str, Any], kept: slice) -> None:
    if "mask" in lists and lists.keys().isdisjoint(("labels", *LOSS_MASKS)):
        raise UnreadableValue(
            f"the field {names['mask']} may mark the tokens to train or those to leave out; if 1 means trained, give "
            f"the source `columns: {{loss_mask: {names['mask']}}}`, and otherwise store labels"
        )
    several = {
        "position_ids": "position_ids" in lists and (np.diff(lists["position_ids"][kept]) != 1).any(),
        "seq_lengths": len(lists.get("seq_lengths", ())) > 1,
        "cu_seqlens": len(lists.get("cu_seqlens", ())) > 2,
    }
    if part := next((part for part, packed in several.items() if packed), None):
        raise UnreadableValue(
            f"the field {names[part]} says that the record is already packed; store one document a record"
        )
