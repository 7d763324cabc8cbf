"""Every token of these sources has an id of its own, so a trained target tells which place of which source it is."""

import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain.data.order.samples import Samples
from packtrain.data.order.shuffling import places_in_shuffle, shuffled
from packtrain.data.prepare import prepare_data

SPAN = 1000  # ids for each source


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Two of text, and one that is packed whole. Gives their paths and the targets of an epoch of each."""
    draw, folder, paths, targets = random.Random(0), tmp_path_factory.mktemp("numbered"), [], []
    for source, longest in enumerate((40, 9, 7)):
        numbers = itertools.count(source * SPAN)
        documents = [list(itertools.islice(numbers, draw.randint(2, longest))) for _ in range(23)]
        masks = ({"labels": [-100, -100, *ids[2:]]} if source == 2 and len(ids) > 2 else {} for ids in documents)
        records = [{"input_ids": ids} | mask for ids, mask in zip(documents, masks, strict=True)]
        paths.append(folder / f"{source}.jsonl")
        paths[-1].write_text("".join(json.dumps(record) + "\n" for record in records))
        targets.append({each for record in records for each in record.get("labels", record["input_ids"])[1:]} - {-100})
    return paths, targets


def batches(data):
    samples = Samples(data.plan, data.root)
    return [samples.train(data.plan.phase(n).samples(n)) for n in range(1, data.iterations + 1)]


@given(st.integers(1, 700), st.integers(0, 1 << 62))
def test_a_shuffle_can_be_undone(count, seed):
    order = np.array([shuffled(index, count, seed, 1) for index in range(count)])
    assert places_in_shuffle(order, count, seed, 1).tolist() == list(range(count))


PHASE = st.fixed_dictionaries(
    {},
    optional={
        "batch.global_size": st.integers(1, 7),
        "data.seq_len": st.sampled_from([7, 11, 16, 29]),
        "weights": st.lists(st.integers(0, 4), min_size=3, max_size=3).filter(any),
    },
).filter(bool)


@given(st.lists(st.tuples(st.integers(1, 9), PHASE), max_size=5), st.integers(0, 3))
def test_random_phases_repeat_nothing_miss_nothing_and_keep_their_shares(make_recipe, sources, changes, seed):
    (paths, targets), start, phases = sources, 1, []
    for wait, change in changes:
        weights = {f"data.sources.{n}.weight": weight for n, weight in enumerate(change.get("weights", ()))}
        phases.append(
            {"start": (start := start + wait), "set": weights | {k: v for k, v in change.items() if "." in k}}
        )
    listed = [{"path": path, "weight": weight} for path, weight in zip(paths, (2, 0, 1), strict=True)]
    recipe = make_recipe(data__sources=listed, data__seq_len=11, seed=seed, phases=phases, train__iterations=start + 40)
    data, left = prepare_data(recipe, 3 * SPAN), [set(each) for each in targets]
    drawn, by_phase = batches(data), recipe.by_phase()
    for iteration, rows in enumerate(drawn, 1):
        now = by_phase[max(each for each in by_phase if each <= iteration)]
        assert rows.labels.shape == (now.batch.global_size, now.data.seq_len)
        trained = rows.labels != -100
        assert (rows.labels[trained] == rows.input_ids[trained] + 1).all()
        inside = rows.position_ids[:, 1:] > 0  # attention reaches back only within one stretch of one document
        assert ((np.diff(rows.input_ids) == 1) | (rows.input_ids[:, 1:] == 0))[inside].all()
        for labels, documents in zip(rows.labels.tolist(), rows.documents, strict=True):
            source, found = documents[0].source, [each for each in labels if each != -100]
            if found and not left[source]:
                left[source] = set(targets[source])
            assert len(set(found)) == len(found) and set(found) <= left[source]
            left[source] -= set(found)
    for phase, last in data.plan.spans(data.iterations):
        counts = Counter(row[0].source for rows in drawn[phase.start - 1 : last] for row in rows.documents)
        weights = [source.weight for source in recipe.at(phase.start).data.sources]
        assert all(
            abs(counts[n] - counts.total() * w / sum(weights)) < (2 if w else 1e-9) for n, w in enumerate(weights)
        )


def test_a_phase_changes_no_earlier_sample_and_a_new_batch_size_no_sample_at_all(make_recipe, sources):
    def flat(**more):
        data = prepare_data(make_recipe(data__sources=sources[0], data__seq_len=11, **more), 3 * SPAN)
        return [row for rows in batches(data) for row in rows.input_ids.tolist()]

    plain = flat(train__iterations=20)
    resized = flat(phases=[{"start": 4, "set": {"batch.global_size": 3, "optim.lr": 1}}])
    assert resized == plain[: 3 * 7 + 5 * 3]
    assert flat(phases=[{"start": 4, "set": {"data.seq_len": 16, "data.sources.0.weight": 9}}])[:21] == plain[:21]


def test_a_longer_sample_joins_the_neighbouring_parts_of_a_text_that_are_left(make_recipe, tmp_path):
    (path := tmp_path / "long.jsonl").write_text(json.dumps({"input_ids": list(range(2000))}))
    phases = [{"start": 2, "set": {"data.seq_len": 200}}]
    data = prepare_data(make_recipe(data__sources=path, data__seq_len=10, phases=phases, train__iterations=2), 2000)
    assert batches(data)[1].position_ids.max() == 199


def test_a_conversation_that_was_too_long_is_trained_whole_once_it_fits(make_recipe, sources):
    phases = [{"start": 2, "set": {"data.seq_len": 16}}]
    options = {"data__seq_len": 4, "data__overlong": "drop", "batch__global_size": 1}
    data = prepare_data(
        make_recipe(data__sources=sources[0][2], phases=phases, train__iterations=40, **options), 3 * SPAN
    )
    labels = [each for rows in batches(data) for each in rows.labels.ravel().tolist() if each != -100]
    assert set(labels[: len(sources[1][2])]) == sources[1][2]


def test_the_report_counts_a_source_that_a_phase_adds(make_recipe, sources):
    added = {"data.sources.1": {"path": sources[0][1], "weight": 3, "name": "late"}}
    recipe = make_recipe(data__sources=sources[0][0], batch__global_size=8, phases=[{"start": 5, "set": added}])
    report = prepare_data(recipe, 3 * SPAN).report
    assert [each["shares"] for each in report["phases"]] == [[1.0], [0.25, 0.75]]
    late = report["sources"][1]
    assert (late["name"], late["share"], late["epochs"]) == ("late", 0.375, 24 / late["samples"])
