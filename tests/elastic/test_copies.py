"""Which nodes get the further copies of each node's snapshots."""

import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain.elastic.copies import choose_partners
from packtrain.elastic.placement import Agent, Node

PLENTY = 1 << 40


def node(name, memory=PLENTY, **more):
    return Node(name, 1, 1, agent=Agent.READY, free_memory=memory, **more)


def partners_of(nodes, hosts=None, before=None, **more):
    """Each rank group's snapshot has 100 bytes, so two slots take 200, which need 400 to be free."""
    hosts = hosts or [each.name for each in nodes]
    return choose_partners(100 * len(hosts), hosts, {each.name: each for each in nodes}, (), before or {}, **more)


def test_a_second_copy_goes_to_another_node_that_is_staying():
    nodes = [node("a"), node("b", draining=True), node("c"), node("head")]
    assert partners_of(nodes, "aabc", most=1) == {"a": ("c",), "b": ("a",), "c": ("a",)}
    assert partners_of([node("a"), node("head")], "a") == {"a": ("head",)}
    assert partners_of([node("a")]) == {}


@pytest.mark.parametrize(("memory", "copies"), [(799, 0), (800, 1), (1199, 1), (1200, 2), (PLENTY, 2)])
def test_more_copies_are_kept_where_memory_allows(memory, copies):
    partners = partners_of([node(name, memory) for name in "abcdefg"])
    assert [len(partners.get(name, ())) for name in "abcdefg"] == [copies] * 7


@pytest.mark.parametrize("label", ["zone", "rack"])
def test_the_second_copy_is_in_another_zone_or_rack_even_on_a_node_without_ranks(label):
    nodes = [node(name, **{label: place}) for name, place in zip("abcde", "xxxyy", strict=True)]
    places = {each.name: getattr(each, label) for each in nodes}
    for hosts in ("abcde", "abc"):
        partners = partners_of(nodes, hosts)
        assert all(places[partners[host][0]] != places[host] for host in hosts)


def test_another_zone_comes_before_another_rack_and_a_third_copy_goes_to_a_third_place():
    places = {"a": "x1", "b": "x1", "c": "x2", "d": "y1", "e": "y1"}
    nodes = [node(name, zone=zone, rack=rack) for name, (zone, rack) in places.items()]
    assert partners_of(nodes, "a") == {"a": ("d", "c")}


def test_partners_stay_and_only_one_that_leaves_is_replaced():
    before = partners_of([node(name) for name in "abcdef"])
    after = partners_of([node(name, draining=name == "c") for name in "abcdefg"], "abcdef", before)
    for host, chosen in after.items():
        assert (len(chosen), "c" in chosen) == (2, False)
        assert set(before[host]) - {"c"} <= set(chosen)


@pytest.mark.parametrize(("memory", "lost", "fatal"), [(800, 2, 6), (PLENTY, 3, 4)])
def test_few_sets_of_nodes_can_take_a_snapshot_with_them(memory, lost, fatal):
    """In a ring of twelve nodes there would be twelve."""
    partners = partners_of([node(name, memory) for name in "abcdefghijkl"])
    holders = [{host, *chosen} for host, chosen in partners.items()]
    assert sum(set(each) in holders for each in itertools.combinations(partners, lost)) == fatal


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12), st.sampled_from([None, "x", "y"])), max_size=7))
def test_no_node_gets_its_own_copies_or_more_than_its_memory_holds(described):
    nodes = [node(str(at), 400 * (groups + spare), zone=zone) for at, (groups, spare, zone) in enumerate(described)]
    groups = Counter({str(at): each[0] for at, each in enumerate(described)})
    partners = partners_of(nodes, list(groups.elements())) if groups.total() else {}
    assert all(len({host, *chosen}) == 1 + len(chosen) for host, chosen in partners.items())
    for at, (_, spare, _) in enumerate(described):
        assert sum(groups[host] for host, chosen in partners.items() if str(at) in chosen) <= spare
