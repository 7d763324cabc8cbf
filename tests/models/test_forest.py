"""Shared prefixes: which tokens are computed, and which keys each of them sees."""

import itertools

import pytest
import torch

from packtrain_models.batch_forest import share_prefixes
from packtrain_models.batch_shares import share_of
from packtrain_models.context.cutting import Cutting
from packtrain_models.families.presets import PRESETS
from packtrain_models.forest import SHORTEST_SHARED
from packtrain_models.layers.attending import attend
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.passes import TilePass
from packtrain_models.registry import read_config
from tests.support.forests import forest_batch, random_forest, whole_batch

CPU = torch.device("cpu")


def ancestors_of(batch):
    """Return each computed token's ancestors and itself, as the documents that use it have them."""
    used = batch.prefixes.uses[0].tolist()
    positions = batch.positions[used].tolist()
    return {token: used[at - positions[at] : at + 1] for at, token in enumerate(used)}


@pytest.mark.parametrize("seed", range(20))
def test_each_distinct_prefix_is_computed_once_and_every_document_stays_whole(seed):
    sequences = random_forest(seed, 13, 41)
    whole, batch = whole_batch(sequences), forest_batch(sequences, multiple=3)
    groups = {tuple(each[:SHORTEST_SHARED]) for each in sequences}
    longer = {tuple(each[:end]) for each in sequences for end in range(SHORTEST_SHARED + 1, len(each) + 1)}
    computed = SHORTEST_SHARED * len(groups) + len(longer)
    assert (len(batch.tokens), sum(batch.prefixes.lengths)) == (computed + -computed % 3, len(whole.tokens) - computed)
    for name in ("tokens", "positions"):
        assert torch.equal(getattr(batch, name)[batch.trained], getattr(whole, name)[whole.trained])


def test_little_or_nothing_in_common_leaves_the_batch_as_it_is():
    header = list(range(SHORTEST_SHARED))
    assert forest_batch([[*header[:-1], 100 + n, 0] for n in range(5)]).prefixes is None
    batch = whole_batch([header + [100 + n] * 500 for n in range(5)])
    assert share_prefixes(batch, 0, room=len(batch.tokens)) is batch
    assert share_prefixes(batch, 0, room=len(batch.tokens) - 1).prefixes.lengths == (SHORTEST_SHARED,) * 4
    assert share_prefixes(batch, None) is batch


def test_a_short_and_a_long_document_share_nothing_under_longrope():
    sequences = [[7] * 11 + [end] * count for end, count in enumerate((1, 9, 2, 13))]
    assert share_prefixes(whole_batch(sequences), 13).prefixes.lengths == (11, 11)


@pytest.mark.parametrize(("window", "cap", "has_sinks"), [(None, None, False), (7, None, True), (11, 1.0, False)])
def test_attention_through_a_forest_is_that_of_each_document_by_itself(window, cap, has_sinks):
    torch.manual_seed(0)
    batch = forest_batch(random_forest(1, 17, 53))
    count = len(batch.tokens)
    inputs = [torch.randn(count, heads, 5, requires_grad=True) for heads in (6, 2, 2)]
    sinks = torch.randn(6) if has_sinks else None
    out = attend(*inputs, TilePass(batch), Execution(), scale=0.3, window=window, cap=cap, sinks=sinks)

    sees = torch.zeros(count, count, dtype=torch.bool)
    for token, ancestors in ancestors_of(batch).items():
        sees[token, ancestors[-(window or count) :]] = True
    q, k, v = (x.repeat_interleave(6 // x.shape[1], 1).transpose(0, 1) for x in inputs)
    scores = 0.3 * q @ k.mT
    scores = (cap * torch.tanh(scores / cap) if cap else scores).masked_fill(~sees, -torch.inf)
    scores = torch.cat((scores, sinks[:, None, None].expand(-1, count, 1)), 2) if has_sinks else scores
    expected = (scores.softmax(-1)[..., :count] @ v).transpose(0, 1)
    grad = torch.randn_like(out)
    results = ((each, *torch.autograd.grad(each, inputs, grad)) for each in (out, expected))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("ranks", "tiles", "window"), [*itertools.product((1, 3), (1, 2, 7), (None, 5, 29))])
def test_every_query_gets_exactly_its_ancestors_from_the_other_ranks_and_tiles(ranks, tiles, window):
    for seed in range(5):
        batch = forest_batch(random_forest(seed, 11, 67))
        cutting = Cutting(batch.lengths, ranks, tiles, [window] if window else [], batch.prefixes.depths)
        shares = [share_of(batch, cutting, rank, 1, 16, True) for rank in range(ranks)]
        routes = [share.tile.routes for share in shares]
        held = [torch.cat(list(map(torch.from_numpy, each.tokens))) for each in routes]
        seen = {}
        for tile, rank in itertools.product(range(tiles), range(ranks)):
            of_all = [each.of(tile, window, CPU) for each in routes]
            near, far = of_all[rank]
            sent = [own[each.near.sent.split(each.near.outgoing)[rank]] for own, each in zip(held, of_all, strict=True)]
            assert list(map(len, sent)) == near.incoming
            keys = torch.cat(sent)[near.order][near.segments.key_rows].split(near.segments.keys)
            lists = [
                of_a_segment[: len(of_a_segment) - later][-(window or 1000) :].tolist()
                for of_a_segment, queries in zip(keys, near.segments.queries, strict=True)
                for later in reversed(range(queries))
            ]
            for number, far_round in enumerate(far):
                arriving = torch.cat([own[each.far[number].rows] for own, each in zip(held, of_all, strict=True)])
                lists[: far_round.queries] = [each + arriving.tolist() for each in lists[: far_round.queries]]
            seen |= zip(routes[rank].tokens[tile].tolist(), map(sorted, lists), strict=True)
        assert seen == {token: each[-(window or 1000) :] for token, each in ancestors_of(batch).items()}
        assert sum(each.prefixes.uses.shape[1] for share in shares for each in share.tiles) == len(batch.trained)


def test_a_shared_prefix_counts_once_among_the_flops():
    config = read_config(PRESETS["benchmark"])
    assert config.flops([100, 100], 7, shared=[100]) == config.flops([100], 7)
    assert config.flops([100, 90], 0, shared=[60]) == config.flops([100, 90], 0) - config.flops([60], 0)
