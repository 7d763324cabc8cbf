"""The ways of balancing experts, written plainly around Transformers' models: a document at a time, in one process."""

import torch
import torch.nn.functional as F

from packtrain.data.order.samples import Samples
from tests.support import reference


class Balanced:
    def __init__(self, model, balance, weight):
        self.model, self.balance, self.weight = model, balance, weight
        self.routers = [each for each in model.modules() if type(each).__name__.lower().endswith("topkrouter")]
        self.biases = [getattr(each, "e_score_correction_bias", torch.zeros(each.num_experts)) for each in self.routers]
        self.frequencies = [torch.full((each.num_experts,), 1 / each.num_experts) for each in self.routers]
        self._seen = [[] for _ in self.routers]  # for each layer, each document of the sample in hand
        self._samples = []
        for number, router in enumerate(self.routers):
            router.register_forward_hook(lambda _, __, result, number=number: self._route(number, *result))

    def _route(self, number, logits, weights, chosen):
        router = self.routers[number]
        if hasattr(router, "e_score_correction_bias"):
            probabilities = F.normalize(logits.sigmoid(), p=1, dim=1)
        else:
            probabilities = logits.softmax(1)
            if self.balance == "bias":
                chosen = (probabilities + self.biases[number]).topk(router.top_k).indices
                weights = probabilities.gather(1, chosen)
                weights = F.normalize(weights, p=1, dim=1) if getattr(router, "norm_topk_prob", True) else weights
        self._seen[number].append((probabilities, F.one_hot(chosen, router.num_experts).sum(1).float()))
        return logits, weights, chosen

    def end_sample(self):
        self._samples.append([[torch.cat(each) for each in zip(*layer, strict=True)] for layer in self._seen])
        self._seen = [[] for _ in self.routers]

    def end_batch(self):
        """Move the biases. Returns what the balancing adds to the loss, and the fields that the record must have."""
        by_layer, self._samples = list(zip(*self._samples, strict=True)), []
        tokens = sum(len(probabilities) for probabilities, _ in by_layer[0])
        switch = [self._switch_loss(number, layer) / tokens for number, layer in enumerate(by_layer)]
        has_a_loss = self.balance in ("sample", "global")
        counts = [sum(choices.sum(0) for _, choices in layer) for layer in by_layer]
        self.frequencies = [each / each.sum() for each in counts]
        for bias, each in zip(self.biases, counts, strict=True) if self.balance == "bias" else ():
            bias += self.weight * torch.sign(each.mean() - each)
        return self.weight * sum(switch) * has_a_loss, {
            "max_expert_load": max((each.max() / each.mean()).item() for each in counts),
            "idle_experts": sum((each == 0).sum().item() for each in counts),
            **({"balance_loss": sum(switch).item() / len(switch)} if has_a_loss else {}),
        }

    def train_like(self, result):
        """For each of the result's iterations, the fields that its record must have."""
        data, optim = result.prepared.data, result.prepared.recipe.optim
        adam = reference.adamw([each for each in self.model.parameters() if each.requires_grad], optim)
        for iteration, rate in enumerate(result["lr"], 1):
            rows = Samples(data.plan, data.root).train(data.plan.phase(iteration).samples(iteration))
            total = 0
            for row, documents in enumerate(rows.documents):
                for place in ((row, slice(each.start, each.start + each.length)) for each in documents):
                    logits = self.model(torch.from_numpy(rows.input_ids[place])[None], use_cache=False).logits[0]
                    total += F.cross_entropy(logits, torch.from_numpy(rows.labels[place]), reduction="sum")
                self.end_sample()
            loss = total / (rows.labels != -100).sum()
            balancing, fields = self.end_batch()
            (loss + balancing).backward()
            yield {"loss": loss.item(), "grad_norm": reference.step(adam, optim, rate), **fields}

    def _switch_loss(self, number, samples):
        """The number of experts times the sum of frequency times mean probability, weighted by each sample's tokens."""
        total = 0
        for probabilities, choices in samples:
            frequencies = self.frequencies[number] if self.balance == "global" else choices.sum(0) / choices.sum()
            total += len(probabilities) * len(frequencies) * (frequencies * probabilities.mean(0)).sum()
        return total
