"""Muon, groups, z-loss and distillation in plain torch, on Transformers' whole logits, in one process."""

import fnmatch
from collections import Counter
from unittest import mock

import torch
import torch.nn.functional as F

from packtrain.data.order.samples import Samples
from tests.support import reference


class PlainOptimizer:
    """torch's own Muon and AdamW, with a group for each tensor. An expert's matrix is a view of its stack."""

    def __init__(self, model, optim):
        self.named = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self.views, matrices, others = [], [], []
        for name, each in self.named.items():
            is_stack = ".experts." in name and "lora" not in name
            if optim.kind == "muon" and ".layers." in name and each.ndim == 2 + is_stack:
                views = list(each.data) if is_stack else [each.data]
                self.views.append((each, views))
                matrices.append({"params": views, "name": name})
            else:
                others.append({"params": [each], "name": name})
        self.optimizers = [torch.optim.AdamW(others, betas=optim.betas, eps=optim.eps)] if others else []
        self.optimizers += [torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw")] if matrices else []

    def step(self, optim, rate):
        for each in self.named.values():
            each.grad = torch.zeros_like(each) if each.grad is None else each.grad
        norm = torch.nn.utils.clip_grad_norm_(self.named.values(), optim.clip)
        for each, views in self.views:
            for view, gradient in zip(views, each.grad.view(-1, *each.shape[-2:]), strict=True):
                view.grad = gradient
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                name = group["name"]
                own = next((it for it in optim.groups if any(fnmatch.fnmatch(name, glob) for glob in it.match)), None)
                decay = optim.weight_decay * (self.named[name].ndim > 1)
                group["lr"] = rate * (own.lr_scale if own else 1)
                group["weight_decay"] = decay if not own or own.weight_decay is None else own.weight_decay
            with mock.patch.object(
                torch.Tensor, "bfloat16", lambda x: x.clone()
            ):  # torch always orthogonalises in bf16
                optimizer.step()
        for each in self.named.values():
            each.grad = None
        return norm.item()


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
