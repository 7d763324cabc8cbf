"""Muon, groups, z-loss and distillation in plain torch, on Transformers' whole logits, in one process."""

import fnmatch
import math
import pkgutil
import re
from collections import Counter
from unittest import mock

import torch
import torch.nn.functional as F

from packtrain.data.order.samples import Samples
from packtrain.plugins.optimizers import UpdateSettings
from tests.support import reference


def _matrices_of(model, name, values):
    """Return views of the matrices that Muon updates in this tensor: none, all of it, or one for each expert."""
    if not re.search(r"\.(layers|h|blocks)\.\d+\.", name) or name.endswith(("bias", "conv1d.weight")):
        return []
    if re.search(r"experts\.mlp\.(w1|v1|w2)$", name):  # DBRX lays its experts' matrices one below the other
        values = values.unflatten(0, (model.config.ffn_config.moe_num_experts, -1))
    return list(values) if values.ndim == 3 else [values] if values.ndim == 2 else []


class PlainOptimizer:
    """torch's own Muon and AdamW, or a user's class, with a group for each tensor.

    `named` has the tensors that train, by default the model's own. An expert's matrix is a view of its stack.
    """

    def __init__(self, model, optim, named=None):
        self.named = named or {name: each for name, each in model.named_parameters() if each.requires_grad}
        self.own = pkgutil.resolve_name(optim.kind)(**optim.options) if ":" in optim.kind else None
        self.model, self.steps = model, 0
        self.groups, self.slots, matrices, others = {}, {}, [], []
        for name, each in self.named.items():
            if views := self._views(optim, name, each.data):
                self.groups[name] = {"params": views}
                matrices += [] if self.own else [self.groups[name]]
            else:
                self.groups[name] = {"params": [each]}
                others.append(self.groups[name])
        self.optimizers = [torch.optim.AdamW(others, betas=optim.betas, eps=optim.eps)] if others else []
        self.optimizers += [torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw")] if matrices else []

    def _views(self, optim, name, values):
        """Return the parts of a tensor that are not AdamW's."""
        if self.own:
            is_routed = (
                re.search(r"\.experts\.(gate_up|up|down)_proj", name) and self.model.config.model_type != "llama4_text"
            )
            parts = list(values) if is_routed else [values]
            return parts if self.own.slots(name, parts[0].shape) else []
        return _matrices_of(self.model, name, values) if optim.kind == "muon" else []

    def step(self, optim, rate):
        self.steps += 1
        for each in self.named.values():
            each.grad = torch.zeros_like(each) if each.grad is None else each.grad
        norm = torch.nn.utils.clip_grad_norm_(self.named.values(), optim.clip or math.inf)
        for name, each in self.named.items():
            group = self.groups[name]
            own = next((it for it in optim.groups if any(fnmatch.fnmatch(name, glob) for glob in it.match)), None)
            decay = optim.weight_decay * (each.ndim > 1)
            group["lr"] = rate * (own.lr_scale if own else 1)
            group["weight_decay"] = decay if not own or own.weight_decay is None else own.weight_decay
            for number, gradient in enumerate(self._views(optim, name, each.grad)):
                group["params"][number].grad = gradient
                if self.own:
                    self._update_by_the_class(name, number, optim)
        with mock.patch.object(torch.Tensor, "bfloat16", lambda x: x.clone()):  # torch always orthogonalises in bf16
            for optimizer in self.optimizers:
                optimizer.step()
        for each in self.named.values():
            each.grad = None
        return norm.item()

    def _update_by_the_class(self, name, number, optim):
        group = self.groups[name]
        weight = group["params"][number]
        wanted = self.own.slots(name, weight.shape)
        shapes = wanted if isinstance(wanted, dict) else dict.fromkeys(wanted, weight.shape)
        slots = self.slots.setdefault((name, number), {slot: torch.zeros(shape) for slot, shape in shapes.items()})
        step = UpdateSettings(self.steps, group["lr"], group["weight_decay"], optim.betas, optim.eps, 1.0)
        self.own.update(weight, weight.grad, slots, step)


def terms_of(logits, targets, objective, teacher_logits=None):
    """Each summed over the tokens."""
    terms = {"cross_entropy": F.cross_entropy(logits, targets, reduction="sum")}
    terms["z_loss"] = objective.z_loss * logits.logsumexp(1).square().sum()
    if teacher_logits is None:
        return terms | {"loss": terms["cross_entropy"] + terms["z_loss"]}
    temperature = objective.temperature or 1
    student = (logits.double() / temperature).softmax(1)
    teacher = (teacher_logits[:, : logits.shape[1]].double() / temperature).softmax(1)
    if (count := objective.top_k or 64) < teacher.shape[1]:
        top = teacher.topk(count).indices
        student, teacher = (
            torch.cat((p.gather(1, top), 1 - p.gather(1, top).sum(1, True)), 1) for p in (student, teacher)
        )
    terms["kl"] = (teacher * (teacher.log() - student[:, : teacher.shape[1]].log())).sum()
    loss = temperature**2 * terms["kl"] + objective.lm_weight * terms["cross_entropy"] + terms["z_loss"]
    return terms | {"loss": loss}


def plain_records(model, prepared, rates, teacher=None):
    data, recipe = prepared.data, prepared.recipe
    optimizer = PlainOptimizer(model, recipe.optim)
    for iteration, rate in enumerate(rates, 1):
        rows = Samples(data.plan, data.root).train(data.plan.phase(iteration).samples(iteration))
        own, sums, count = recipe.at(iteration), Counter(), int((rows.labels != -100).sum())
        for ids, labels in reference.documents(rows.input_ids, rows.labels, rows.position_ids):
            trained = labels != -100
            with torch.no_grad():
                taught = teacher and teacher(ids[None], use_cache=False).logits[0, trained]
            terms = terms_of(
                model(ids[None], use_cache=False).logits[0, trained], labels[trained], own.objective, taught
            )
            (terms["loss"] / count).backward()
            sums.update({key: value.item() / count for key, value in terms.items()})
        yield dict(sums) | {"grad_norm": optimizer.step(own.optim, rate)}


def assert_trains_like(model, result, teacher=None):
    for record, expected in zip(
        result.records, plain_records(model, result.prepared, result["lr"], teacher), strict=True
    ):
        shared = {key: value for key, value in expected.items() if key in record}
        assert {"loss", "grad_norm"} <= shared.keys()
        torch.testing.assert_close({key: record[key] for key in shared}, shared, rtol=1e-4, atol=1e-9)
