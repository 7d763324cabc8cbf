import itertools
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from packtrain.layout.ranks import AXES, Layout
from packtrain.layout.stages import stage_layers
from packtrain_models.registry import read_config
from tests.support.tiny_models import ODD_LLAMA


@given(st.tuples(*[st.integers(1, 4)] * 3))
def test_ranks_count_through_a_group_then_through_the_stages_then_through_the_replicas(sizes):
    layout = Layout(*sizes)
    assert list(layout.items()) == list(zip(AXES, (*sizes, 1, 1), strict=True))
    for rank, (replica, stage, index) in enumerate(itertools.product(*map(range, reversed(sizes)))):
        assert layout.rank(data=replica, pipeline=stage, tensor=index) == rank
        assert [each.rank for each in layout.place_of(rank).values()] == [index, stage, replica, 0, 0]
        assert layout.ranks_of_group(layout.group_of(rank))[index] == rank
    for axis in AXES:
        groups = layout.groups_along(axis)
        assert sorted(itertools.chain(*groups)) == list(range(layout.world_size))
        assert all([layout.place_of(rank)[axis].rank for rank in each] == list(range(layout[axis])) for each in groups)


@given(st.tuples(*[st.integers(1, 3)] * 4))
def test_the_groups_that_exchange_tokens_are_neighbours_and_belong_to_consecutive_replicas(sizes):
    tensor, pipeline, copies, expert = sizes
    layout = Layout(tensor, pipeline, copies * expert, expert)
    for axis in (*AXES, "expert_data"):
        assert sorted(itertools.chain(*layout.groups_along(axis))) == list(range(layout.world_size))
    for ranks in layout.groups_along("data"):
        assert [layout.place_of(rank)["data"].rank for rank in ranks] == list(range(layout.data))
    for ranks in layout.groups_along("expert"):
        first = layout.place_of(ranks[0])["data"].rank
        assert [layout.place_of(rank)["data"].rank - first for rank in ranks] == list(range(expert))
        assert [layout.group_of(rank) - layout.group_of(ranks[0]) for rank in ranks] == list(range(expert))
    assert all(len({layout.place_of(n)["expert"] for n in each}) == 1 for each in layout.groups_along("expert_data"))


@given(st.tuples(*[st.integers(1, 3)] * 5))
def test_the_groups_that_share_a_sample_are_neighbours_and_hold_the_same_weights(sizes):
    tensor, pipeline, copies, expert, context = sizes
    layout = Layout(tensor, pipeline, copies * expert, expert, context)
    for ranks in layout.groups_along("context"):
        assert [layout.group_of(rank) - layout.group_of(ranks[0]) for rank in ranks] == list(range(context))
    for ranks in layout.groups_along("data", "context"):
        places = {(layout.place_of(rank)["tensor"], layout.place_of(rank)["pipeline"]) for rank in ranks}
        assert (len(places), len(set(ranks))) == (1, layout.holders)
    assert Layout.of_record(layout.as_fields()) == layout


def test_stages_are_balanced_by_cost_where_the_layers_differ():
    config = read_config(ODD_LLAMA | {"num_hidden_layers": 8})
    first, *others = config.architecture.layers
    wide = first._replace(mlp=replace(first.mlp, inner_size=1000))  # it costs about as much as seven others
    uneven = replace(config, written="uneven", architecture=replace(config.architecture, layers=(wide, *others)))
    assert stage_layers(uneven, 2, 37) == [range(1), range(1, 8)]
