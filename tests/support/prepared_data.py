"""Reading back the samples of prepared data."""

from packtrain.data.order.samples import Samples


def epoch(data):
    return Samples(data.plan, data.root).train(range(sum(packing.samples for packing in data.plan.phases[0].train)))


def texts(rows):
    """Of documents that each fit in a sample and were tokenised as bytes."""
    ids = rows.input_ids.tolist()
    pieces = (ids[n][each.start : each.start + each.length] for n, row in enumerate(rows.documents) for each in row)
    return sorted(bytes(token for token in piece if token < 256).decode() for piece in pieces)


def batches(result):
    data = result.prepared.data
    return [Samples(data.plan, data.root).train(data.plan.phase(n).samples(n)) for n in result["iteration"]]
