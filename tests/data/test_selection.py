"""Records that hold the template's tokens, whole records on each side of the split, and pairs that a cut spoils."""

import re
import shutil

import pytest

from packtrain import InputError, Recipe
from packtrain.data.documents import formatted
from packtrain.data.order.samples import Samples
from packtrain.data.report import describe_batch
from packtrain.runs.commits.pinning import with_models_pinned
from packtrain.runs.folder import RunFolder
from packtrain.storage.location import Location
from tests.support.containers import save
from tests.support.conversations import Q, turn
from tests.support.forests import REWRITES

ASKED = "<|im_start|>user\nWhere?<|im_end|>\n<|im_start|>assistant\n"
ONCE = f"{ASKED}⟦Here.<|im_end|>⟧"


@pytest.mark.parametrize(
    ("record", "note"),
    [
        ({"prompt": ASKED, "completion": "Here.<|im_end|>\n"}, formatted.WHOLE),
        ({"instruction": ASKED, "output": "Here."}, formatted.WHOLE),
        ({"messages": [turn("user", "Where?"), turn("assistant", "Here.<|im_end|>")]}, formatted.ENDED),
    ],
)
def test_a_record_gets_the_templates_tokens_once(shown, record, note):
    (document,) = shown(record, template="chatml")
    assert (document.rstrip(), shown.report["notes"]) == (ONCE, [note])


def test_a_text_that_ends_with_the_end_token_and_a_line_break_gets_no_second_one(shown):
    assert shown({"text": "Here.<|endoftext|>\n"}, template="chatml") == ["H⟦ere.$⟧"]


def pairs(make_recipe, records, folder, **overrides):
    from packtrain.data.prepare import prepare_data

    data = prepare_data(make_recipe(data__sources=[save(records, "jsonl", folder)], **overrides), 300, pairs=True)
    rows = Samples(data.plan, data.root).train(range(data.plan.phases[0].train[0].samples))
    return data, [line for line in describe_batch(data, [rows]) if not line.startswith(("== ", "-- "))]


def test_a_formatted_pair_gets_them_once_too(make_recipe, tmp_path):
    record = {"prompt": ASKED, "chosen": "Here.<|im_end|>\n", "rejected": "No.<|im_end|>\n"}
    _, sides = pairs(make_recipe, [record], tmp_path, data__chat_template="chatml", data__seq_len=99)
    assert sides == [ONCE, ONCE.replace("Here", "No")]


@pytest.mark.parametrize(("version", "kept"), [(None, 1), (1, 2)])
def test_a_pair_whose_answers_differ_only_after_the_cut_is_dropped(make_recipe, tmp_path, version, kept):
    late = {"prompt": "Go", "chosen": "a" * 60 + "yes", "rejected": "a" * 60 + "no"}
    early = {"prompt": "Go", "chosen": "yes" + "a" * 60, "rejected": "no" + "a" * 60}
    data, sides = pairs(
        make_recipe,
        [late, early],
        tmp_path,
        data__seq_len=80,
        data__overlong="truncate",
        data__selection_version=version,
    )
    assert (len(sides), data.report["sources"][0]["skipped"].get("overlong", 0)) == (2 * kept, 2 - kept)


def test_a_multiple_choice_record_does_not_lose_its_choices(shown):
    with pytest.raises(InputError, match="line 1: the field choices holds the choices"):
        shown({"question": "2+2?", "choices": ["3", "4"], "answer": 1})
    assert len(shown({"messages": [Q, turn("assistant", "4")], "choices": ["3", "4"]})) == 1


@pytest.mark.parametrize(("version", "is_whole"), [(None, True), (1, False)])
def test_a_conversation_lies_on_one_side_of_the_split(prepare, tmp_path, version, is_whole):
    records = [
        {"messages": [each for k in range(3) for each in (turn("user", f"{n}?"), turn("assistant", f"hm|#{n}#{k}"))]}
        for n in range(101)
    ]
    options = {"data__validation": 0.2, "data__chat_template": REWRITES, "data__selection_version": version}
    data = prepare(save(records, "jsonl", tmp_path), data__seq_len=300, **options)
    samples, phase = Samples(data.plan, data.root), data.plan.phases[0]
    sides = samples.train(range(phase.train[0].samples)), samples.validation(range(phase.validation[0].samples))
    trained, held = (re.findall(r"⟦hm\|#(\d+)#", "".join(describe_batch(data, [rows]))) for rows in sides)
    assert (len(trained) + len(held), 30 < len(held) < 90, set(trained).isdisjoint(held)) == (303, True, is_whole)


@pytest.mark.parametrize("way", ["continues", "replays", "branches", "is new"])
def test_a_released_run_keeps_its_selection(make_recipe, request, tmp_path, way):
    old = shutil.copytree(request.config.rootpath / "tests/released/2e25653/steered", tmp_path / "old")
    recipe = {
        "continues": make_recipe(run__dir=old),
        "replays": Recipe.load(old, {"run.dir": tmp_path / "new", "model": {"preset": "tiny"}}),
        "branches": make_recipe(run__from=f"{old}@4"),
        "is new": make_recipe(),
    }[way]
    pinned = with_models_pinned(recipe, RunFolder(Location.of(recipe.run.dir)))
    assert pinned.data.selection_version == (None if way == "is new" else 1)
