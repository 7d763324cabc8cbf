"""DPO in plain torch on Transformers' models."""

import torch
import torch.nn.functional as F

from tests.support import reference


def scores(model, rows):
    """[pairs, 2] summed log-probabilities, and their counts of tokens, a document at a time."""
    documents = list(reference.documents(rows.input_ids, rows.labels, rows.position_ids))
    found = [-F.cross_entropy(model(ids[None]).logits[0], labels, reduction="sum") for ids, labels in documents]
    return torch.stack(found).view(-1, 2), torch.stack([(labels != -100).sum() for _, labels in documents]).view(-1, 2)


def dpo(model, initial, rows, beta=0.3):
    with torch.no_grad():
        before = scores(initial, rows)[0]
    chosen, rejected = (beta * (scores(model, rows)[0] - before)).unbind(1)
    margin = chosen - rejected
    return -F.logsigmoid(margin).mean(), margin, chosen, rejected


def slic(found, counts, beta, margin):
    """Each pair's loss under the shipped example, given the results of `scores`."""
    return (margin - found[:, 0] + found[:, 1]).clamp(min=0) - beta * found[:, 0] / counts[:, 0]
