"""Token ids with labels, padding and masks beside them."""

import numpy as np
import pytest

from packtrain import InputError
from tests.support.containers import CONTAINERS, save
from tests.support.prepared_data import epoch

IDS, PAD, ANSWER = list(b"2+2=four"), [0, 0, 0], [0] * 4 + [1] * 4
LABELS = [-100] * 4 + IDS[4:]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    "record",
    [
        {"input_ids": IDS + PAD, "labels": LABELS + [-100] * 3, "attention_mask": [True] * 8 + [False] * 3},
        {"input_ids": PAD + IDS, "labels": PAD + LABELS, "attention_mask": PAD + [1] * 8},
        {"tokens": IDS, "loss_mask": [float(each) for each in ANSWER]},
        {"input_ids": IDS, "labels": IDS, "completion_mask": ANSWER, "position_ids": list(range(8))},
        {"input_ids": IDS, "assistant_masks": ANSWER, "text": "what it was made from"},
    ],
)
def test_only_what_the_masks_leave_is_trained_and_padding_is_dropped(shown, record, container):
    assert shown(record, container=container) == ["2+2=⟦four⟧"]


def test_masked_records_are_packed_whole_and_others_as_before(prepare, tmp_path):
    def rows(**beside):
        records = [{"input_ids": [n, *IDS[1:]], **beside} for n in range(40)]
        return epoch(prepare(save(records, "jsonl", tmp_path)))

    assert {each.length for row in rows(labels=LABELS).documents for each in row} == {8}
    assert np.array_equal(rows(attention_mask=[1] * 8, labels=[-100, *IDS[1:]]).labels, rows().labels)
    assert len({each.length for row in rows().documents for each in row}) > 1


@pytest.mark.parametrize(
    ("beside", "named"),
    [
        ({"labels": [*LABELS[1:], -100]}, "labels is shifted by one"),
        ({"labels": [*LABELS[:7], 5]}, "labels holds 5 at the token id 114"),
        ({"labels": LABELS[1:]}, "labels has 7 values for 8 token ids"),
        ({"loss_mask": [0.5] * 8}, "loss_mask holds values other than 0 and 1"),
        ({"attention_mask": [1, 0] * 4}, "attention_mask has a 0 between its 1s"),
        ({"position_ids": [0, 1, 2, 3] * 2}, "position_ids says that the record is already packed"),
        ({"mask": ANSWER}, "columns: {loss_mask: mask}"),
        ({"advantages": [0.5] * 8}, "advantages belongs to a rollout"),
    ],
)
def test_a_mask_that_cannot_be_followed_is_refused_by_name(shown, beside, named):
    with pytest.raises(InputError, match=f"line 1: .*{named}"):
        shown({"input_ids": IDS} | beside)


def test_columns_names_a_mask_and_segments_are_their_own(shown):
    assert shown({"ids": IDS, "mask": ANSWER}, columns={"input_ids": "ids", "loss_mask": "mask"}) == ["2+2=⟦four⟧"]
    assert shown({"segments": [{"text": "2+2=", "label": False}, {"text": "four", "label": True}]}) == ["2+2=⟦four⟧"]
