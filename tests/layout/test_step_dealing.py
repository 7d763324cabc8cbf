"""Dealing a loop's rows, which have any lengths."""

from hypothesis import given
from hypothesis import strategies as st

from packtrain.layout.ranks import Layout
from packtrain.layout.step_dealing import deal_step

LENGTHS = st.lists(st.integers(1, 37), min_size=1, max_size=60)


@given(LENGTHS, st.integers(1, 7), st.integers(1, 3), st.booleans(), st.booleans())
def test_each_sample_comes_once_and_no_micro_batch_is_too_large(lengths, replicas, stages, exact, in_lockstep):
    shares = deal_step(lengths, lengths, 41, Layout(1, stages, replicas), exact, in_lockstep)
    assert sorted(sample for share in shares for batch in share for sample in batch) == list(range(len(lengths)))
    assert max(sum(lengths[sample] for sample in batch) for share in shares for batch in share) <= 41
    assert (len(shares), min(map(len, shares)) > 0) == (replicas, True)
    assert not in_lockstep or len(set(map(len, shares))) == 1
    loads = [sum(lengths[sample] for batch in share for sample in batch) for share in shares]
    assert max(loads) - min(loads) <= (41 if exact else max(lengths))


@given(LENGTHS, st.integers(2, 5), st.integers(1, 3))
def test_an_exact_runs_micro_batches_meet_the_same_others_at_any_replica_count(lengths, groups, expert):
    def turns(replicas):
        shares = deal_step(lengths, lengths, 41, Layout(1, 1, replicas, expert), exact=True, in_lockstep=True)
        together = (zip(*shares[first : first + expert], strict=True) for first in range(0, replicas, expert))
        return sorted(turn for each in together for turn in each if any(turn))

    assert turns(groups * expert) == turns(expert)
