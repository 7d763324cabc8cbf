"""Finding the fastest way that trains a Transformers model rightly, or why there is none.

A shrunk copy runs in Transformers, one document at a time, and then in each of Packtrain's ways on the same documents
packed. The first way whose losses and gradients agree is taken.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from packtrain_models.architecture import LogitRule
from packtrain_models.batch import TokenBatch
from packtrain_models.batch_builder import build_batch
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.files.sources import HeldWeights
from packtrain_models.files.weights import load_weights
from packtrain_models.from_transformers.architecture import ForwardStrategy, TransformersModel
from packtrain_models.from_transformers.attention import NotHonoured
from packtrain_models.from_transformers.experts import score_source
from packtrain_models.from_transformers.family import TransformersFamily
from packtrain_models.from_transformers.initial import made_whole
from packtrain_models.from_transformers.modules import Linear
from packtrain_models.from_transformers.recurrence import may_be_recurrent
from packtrain_models.from_transformers.shard import TransformersShard, shard_builder
from packtrain_models.from_transformers.shrinking import SHORT, shrunk_model
from packtrain_models.from_transformers.skeleton import (
    Skeleton,
    in_one_line,
    quietly,
    skeleton_to_read,
    transformers_config,
)
from packtrain_models.layers.execution import Execution, sharding_of
from packtrain_models.layers.experts import Experts
from packtrain_models.layers.model import StagePart
from packtrain_models.routing import ROUTER_LOGITS_REFUSAL

_LENGTHS = (2 * SHORT + 1, SHORT - 2, SHORT + 2)
_LOSS_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 2e-3  # of the norm, since deep random models amplify rounding
_RANDOM = re.compile(r"(?!summary|classifier|encoder)\w*(drop|jitter)\w*")
_AN_EXPERT = re.compile(r"experts\.\w*\d")


def sources_of_randomness(written: str) -> list[str]:
    """The config's keys for dropout and the like that are not 0, at any depth."""

    def within(settings: Mapping[Any, Any], prefix: str) -> Iterator[str]:
        for key, value in settings.items():
            if isinstance(value, Mapping):
                yield from within(value, f"{prefix}{key}.")
            elif _RANDOM.fullmatch(str(key)) and type(value) is float and value > 0:
                yield f"{prefix}{key}"

    return list(within(transformers_config(json.loads(written)).to_dict(), ""))


def examined(config: ModelConfig, load_code: Callable[[], object] | None = None) -> ModelConfig:
    model = config.architecture
    assert isinstance(model, TransformersModel)
    return replace(config, architecture=replace(model, **_findings(model.written), load_code=load_code))


class _Expected(NamedTuple):
    batch: TokenBatch
    losses: Tensor
    weights: Mapping[str, Tensor]
    gradients: Mapping[str, Tensor | None]
    between_blocks: Sequence[Sequence[Tensor]]  # for each document, each block's output


class _Differs(Exception):
    pass


@functools.lru_cache(maxsize=16)
def _findings(written: str) -> dict[str, Any]:
    """Fields of the `TransformersModel`."""
    raw = json.loads(written)
    if keys := sources_of_randomness(written):
        raise ModelError(
            f"{', '.join(keys)} would draw random masks, which would depend on the layout; train without them, with "
            + " ".join(f"model.config.{key}=0.0" for key in keys)
        )
    if raw.get("output_router_logits"):
        raise ModelError(ROUTER_LOGITS_REFUSAL)
    with quietly(), torch.random.fork_rng(devices=()), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        settings, model = shrunk_model(raw)
        small = TransformersFamily().read(settings)
        starts = _starts_by_the_constructor(TransformersFamily().read(raw), small, model)
        rule = _logit_rule(model)
        expected = _run_in_transformers(model, small)
        with_our_experts = _way_with_our_experts(small, rule, expected)
        way, notes, uncalled = with_our_experts or _fastest_way(_with_its_own_experts(small), rule, expected)
        mixing = _other_mixing(small if with_our_experts else _with_its_own_experts(small), way, expected)
        with contextlib.suppress(RuntimeError, AttributeError, LookupError, TypeError):
            way = replace(way, logits=_logit_rule(_without_blocks(raw)))  # it may depend on the real width
    whole = TransformersFamily().read(raw).architecture
    assert isinstance(whole, TransformersModel)
    if whole.routers and not with_our_experts:
        whole = whole.with_its_own_experts()
        notes.append("its experts run in Transformers' own code, so they can be neither spread nor balanced")
    idle = [name for name, each in expected.gradients.items() if each is None and not _AN_EXPERT.search(name)]
    idle = [name for name in idle if name in whole.table and whole.table[name].trains]
    if idle:
        notes.append(f"{len(idle)} tensors, such as {idle[0]}, take no gradient and stay as they are")
    return starts | {
        "way": way,
        "routers": whole.routers,
        "mixes_tokens_in": mixing,
        "notes": tuple(notes),
        "table": {name: spec.frozen() if name in idle else spec for name, spec in whole.table.items()},
        "projections": {
            name: flag
            for name, flag in whole.projections.items()
            if name not in uncalled and f"{name}.weight" not in idle
        },
    }


def _starts_by_the_constructor(config: ModelConfig, small: ModelConfig, model: Any) -> dict[str, Any]:
    """For the tensors that `_init_weights` leaves out. One that the constructor fills with one number starts so."""
    assert isinstance(config.architecture, TransformersModel)
    skeleton = Skeleton(small.to_hf())
    derived = skeleton.derived_buffers
    own = [name for name, spec in small.parameters.items() if spec.initial == "own"]
    left_out = [name for name, each in made_whole(skeleton, [*own, *derived], 0).items() if each.isnan().any()]
    if unset := [name for name in left_out if name in derived]:
        raise ModelError(f"its _init_weights does not fill the buffer {unset[0]}, which no checkpoint holds; add that")
    made = model.state_dict()
    values = {name: made[name].unique() for name in left_out if name in config.parameters}
    constants = {name: each.item() for name, each in values.items() if len(each) == 1 and each.isfinite().all()}
    others = [name for name in values if name not in constants]
    return {"constants": constants, "without_a_start": (*config.architecture.without_a_start, *others)}


def _without_blocks(raw: Mapping[str, Any]) -> Any:
    """At its real size, but without values."""
    skeleton = Skeleton(raw)
    skeleton.modules[skeleton.blocks_name]._modules.clear()
    return skeleton.model


@torch.no_grad()
def _logit_rule(model: Any) -> LogitRule:
    """From the logits that the model returns where its output layer gives made-up products."""
    head = model.get_output_embeddings()
    products = torch.linspace(-60, 60, head.out_features)
    products[:2] = torch.tensor([2.0**-12, 2.0**40])
    tokens = torch.arange(3, 5, device=head.weight.device)[None]
    with head.register_forward_hook(lambda _, __, out: products.expand(out.shape).clone()):
        logits = model.eval()(input_ids=tokens, use_cache=False).logits[0, -1].float()
    if logits.shape == products.shape:
        scale = float(f"{logits[0] / products[0]:.6g}")
        cap = float(logits[1]) if logits[1] < products[1] * scale / 2 else None
        fitted = cap * torch.tanh(products * scale / cap) if cap else products * scale
        if torch.allclose(logits, fitted, rtol=1e-5, atol=1e-6):
            return LogitRule(scale, cap)
    raise ModelError("it changes its logits in another way than by a scale or a cap, which is not implemented")


def _run_in_transformers(model: Any, small: ModelConfig) -> _Expected:
    vocab_size = small.vocab_size
    with torch.no_grad():  # so that no path is silent, as one behind a gate of zeros or through small weights would be
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (
                0.1 if parameter.ndim < 2 else 0.5 * parameter.shape[-1] ** -0.5
            )
    tokens, labels = torch.randint(min(3, vocab_size - 1), vocab_size, (2, 1, sum(_LENGTHS)))
    positions = torch.cat([torch.arange(length) for length in _LENGTHS])[None]
    documents = tokens.split(_LENGTHS, 1)
    weights = {name: each.clone() for name, each in model.state_dict().items()}

    between_blocks: list[list[Tensor]] = []
    for block in set(model.get_submodule(skeleton_to_read(small.written).blocks_name)):
        block.register_forward_hook(lambda _, __, out: between_blocks[-1].append(tree_leaves(out)[0].detach().clone()))

    def logits_of(document: Tensor) -> Tensor:
        between_blocks.append([])
        return model(input_ids=document, use_cache=False).logits[0].float()

    try:
        model.train()
        logits = [logits_of(each) for each in documents]
        losses = F.cross_entropy(torch.cat(logits), labels[0], reduction="none")
        losses.sum().backward()
        with torch.no_grad():
            again = logits_of(documents[0])
            with_another_end = logits_of(torch.cat((documents[0][:, :-1], documents[0][:, :1]), 1))
    except Exception as error:
        raise ModelError(f"Transformers cannot train a shrunk copy of it ({in_one_line(error)})") from None
    if changed := [name for name, each in model.state_dict().items() if not each.equal(weights[name])]:
        raise ModelError(f"its forward pass changes {changed[0]}, which would depend on the layout; use another model")
    if not _are_close(again, logits[0]):
        raise ModelError("its forward pass is random, which would depend on the layout; turn its dropout off")
    if not _are_close(with_another_end[:-1], logits[0][:-1]):
        raise ModelError("its tokens see later ones, so it is not causal; if it has is_decoder, set that to true")
    gradients = {name: each.grad for name, each in model.named_parameters(remove_duplicate=False)}
    return _Expected(
        build_batch(tokens, labels, positions),
        losses.detach(),
        weights,
        gradients,
        between_blocks[: len(documents)],
    )


def _are_close(ours: Tensor, theirs: Tensor) -> bool:
    difference = (ours.detach().double() - theirs.detach().double()).norm()
    return bool(difference <= _LOSS_TOLERANCE * theirs.detach().double().norm())


_Found = tuple[
    ForwardStrategy, list[str], set[str]
]  # with its notes, and the linear layers that the model does not call


def _with_its_own_experts(config: ModelConfig) -> ModelConfig:
    assert isinstance(config.architecture, TransformersModel)
    return replace(config, architecture=config.architecture.with_its_own_experts())


def _recurrent_classes(small: ModelConfig) -> tuple[str, ...]:
    modules = skeleton_to_read(small.written).modules.values()
    return tuple(dict.fromkeys(type(each).__name__ for each in modules if may_be_recurrent(each)))


def _packed_way(small: ModelConfig, rule: LogitRule, expected: _Expected) -> _Found:
    way = ForwardStrategy(logits=rule, recurrent=_recurrent_classes(small))
    way = replace(way, apart=_leaking_classes(_shard(small, way, expected), expected.batch))
    shard = _shard(small, way, expected)
    calls = Counter[nn.Module]()
    for module in shard.modules():
        if isinstance(module, Experts):
            module.register_forward_pre_hook(lambda called, _: calls.update([called]))
    uncalled = _compare(shard, expected)
    if list(calls.values()) != [1] * len(small.routers):
        raise _Differs("it does not call each layer's experts once")
    notes = [f"{name} would not keep documents apart, and so gets one at a time" for name in way.apart]
    return replace(way, attention=frozenset(shard.documents.attention_calls)), notes, uncalled


def _way_with_our_experts(small: ModelConfig, rule: LogitRule, expected: _Expected) -> _Found | None:
    if not small.routers:
        return None
    try:
        way, notes, uncalled = _packed_way(small, rule, expected)
    except Exception:  # its code may read the experts' tensors, or give them other rows than one for each token
        return None
    return replace(way, scores=_kind_of_scores(small, way, expected)), notes, uncalled


@torch.no_grad()
def _kind_of_scores(small: ModelConfig, way: ForwardStrategy, expected: _Expected) -> str | None:
    skeleton = skeleton_to_read(small.written)
    names = {module: name for name, module in skeleton.modules.items()}
    shard = _shard(small, way, expected)
    seen: list[Any] = []
    for source in filter(None, (score_source(skeleton, router) for router in small.routers)):
        hook = functools.partial(lambda index, _, __, result: seen.append(result[index]), source[1])
        shard.model.get_submodule(names[source[0]]).register_forward_hook(hook)
    shard.hidden_states(expected.batch)
    shapes = [tuple(each.flatten(0, -2).shape) for each in seen if isinstance(each, Tensor) and each.ndim > 1]
    if shapes != [(len(expected.batch.tokens), router.experts) for router in small.routers]:
        return None
    are_probabilities = all(each.min() >= 0 and _are_close(each.sum(-1), torch.ones(each.shape[:-1])) for each in seen)
    return "probabilities" if are_probabilities else "logits"


@torch.no_grad()
def _other_mixing(small: ModelConfig, way: ForwardStrategy, expected: _Expected) -> str | None:
    """If attention is all that mixes the tokens, then without it they may come in any order."""
    if not way.is_packed or way.apart or way.recurrent:
        return ", ".join(dict.fromkeys((*way.apart, *way.recurrent))) or "its own attention"
    shard = _shard(small, way, expected)
    shard.documents.mixes_tokens = False
    batch = expected.batch
    order = torch.randperm(len(batch.tokens))
    shuffled = replace(batch, tokens=batch.tokens[order], positions=batch.positions[order])
    return None if _are_close(shard.hidden_states(shuffled), shard.hidden_states(batch)[order]) else "its other layers"


def _fastest_way(small: ModelConfig, rule: LogitRule, expected: _Expected) -> _Found:
    try:
        return _packed_way(small, rule, expected)
    except (_Differs, NotHonoured) as error:
        reason = str(error)
    except Exception:  # whatever it does with a mask that is None, or with an attention function that it does not know
        reason = "it cannot do without its own masks"

    way = ForwardStrategy(is_packed=False, logits=rule, recurrent=_recurrent_classes(small))
    try:
        uncalled = _compare(_shard(small, way, expected), expected)
    except Exception as error:
        problem = error if isinstance(error, _Differs | ModelError) else in_one_line(error)
        raise ModelError(f"a shrunk copy does not train here as in Transformers ({problem}); use another") from None
    return way, [f"it runs with its own attention, one document at a time, which is slower, since {reason}"], uncalled


def _shard(small: ModelConfig, way: ForwardStrategy, expected: _Expected) -> TransformersShard:
    assert isinstance(small.architecture, TransformersModel)
    build = shard_builder(replace(small, architecture=replace(small.architecture, way=way)))
    shard = build(Execution(), StagePart(range(small.num_hidden_layers)))
    load_weights(shard, HeldWeights(expected.weights))
    return shard


@torch.no_grad()
def _leaking_classes(shard: TransformersShard, batch: TokenBatch) -> tuple[str, ...]:
    """Of the blocks' parts and the modules beside the blocks, those that give other results a document at a time."""
    leaking: dict[str, None] = {}

    def try_apart(module: nn.Module, arguments: Any, options: Any, result: Any) -> None:
        try:
            apart = shard.documents.one_at_a_time(module.forward, *arguments, **options)
            pairs = zip(tree_leaves(apart), tree_leaves(result), strict=True)
            if not all(
                _are_close(*pair) for pair in pairs if isinstance(pair[0], Tensor) and pair[0].shape == pair[1].shape
            ):
                leaking[type(module).__name__] = None
        except Exception:  # its arguments cannot be cut into documents; if it does leak, the comparison shows that
            return

    blocks = shard.blocks_used_whole()
    holder = next(
        each for each in shard.model.modules() if any(blocks[0] in child.children() for child in each.children())
    )
    candidates = {type(child): child for parent in (holder, *blocks) for child in parent.children()}
    for kind, module in candidates.items():
        if kind is not Linear:
            module.register_forward_hook(try_apart, with_kwargs=True)
    shard.hidden_states(batch)
    return tuple(leaking)


def _hold_to(shard: TransformersShard, between_blocks: Sequence[Sequence[Tensor]]) -> None:
    """Each block's output is compared, and then replaced by Transformers'. A deep model with random weights would
    otherwise amplify rounding until it looked like a fault."""
    calls = itertools.count()

    def compare_and_replace(_: nn.Module, __: Any, result: Any) -> None:
        call = next(calls)
        ours = tree_leaves(result)[0]
        by_document = [outputs[call] for outputs in between_blocks]
        theirs = torch.cat([each.flatten() for each in by_document]) if ours.ndim == 1 else torch.cat(by_document, -2)
        if not _are_close(ours, theirs):
            raise _Differs("its blocks' outputs would differ from Transformers'")
        ours.data.copy_(theirs)

    for block in set(shard.blocks_used_whole()):
        block.register_forward_hook(compare_and_replace)


def _compare(shard: TransformersShard, expected: _Expected) -> set[str]:
    """Raises unless it agrees. Returns the names of the linear layers that were not called."""
    names = {each: name for name, each in shard.model.named_modules() if isinstance(each, Linear)}
    uncalled = {name for name in names.values() if not _AN_EXPERT.search(name)}
    for module in names:
        module.register_forward_pre_hook(lambda called, _: uncalled.discard(names[called]))
    _hold_to(shard, expected.between_blocks)
    losses = shard(expected.batch, score=lambda outputs: outputs.token_losses())
    if not _are_close(losses, expected.losses):
        raise _Differs("its losses would differ from Transformers'")
    losses.sum().backward()
    difference = total = 0.0
    for parameter in shard.parameters():
        theirs = expected.gradients[sharding_of(parameter).slices[0].name]
        ours, theirs = (torch.zeros_like(parameter) if each is None else each for each in (parameter.grad, theirs))
        difference += float((ours - theirs).square().sum())
        total += float(theirs.square().sum())
    if not math.sqrt(difference) <= _GRADIENT_TOLERANCE * math.sqrt(total):
        raise _Differs("its gradients would differ from Transformers'")
    return uncalled
