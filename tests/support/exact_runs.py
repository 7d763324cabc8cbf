"""The settings of a short exact run, and the figures that two such runs must share."""

EXACT = {"train__exact": True, "train__digest_every": 1, "train__precision": "bf16", "train__iterations": 6}


def bits(result, first=0):
    keys = "loss", "grad_norm", "digest", "validation_loss", "reward_margin"
    return [[record.get(key) for key in keys] for record in result.records[first:]]
