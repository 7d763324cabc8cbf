"""Finding the fastest `ForwardStrategy` that trains a Transformers model correctly, or the reason why there is none.

A shrunk copy runs in Transformers, one document at a time, and then with each strategy on the same documents packed.
The first strategy whose losses and gradients agree is taken.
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
from packtrain_models.from_transformers.initial import initialised_in_full
from packtrain_models.from_transformers.logit_rules import logit_rule, rule_at_the_real_width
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
GRADIENT_TOLERANCE = 2e-3  # relative to the norm, since deep random models amplify rounding
_RANDOM = re.compile(r"(?!summary|classifier|encoder)\w*(drop|jitter)\w*")
_AN_EXPERT = re.compile(r"experts\.\w*\d")


def sources_of_randomness(written: str) -> list[str]:
    """Return the config's keys for dropout and the like that are not 0, at any depth."""

    def within(settings: Mapping[Any, Any], prefix: str) -> Iterator[str]:
        for key, value in settings.items():
            if isinstance(value, Mapping):
                yield from within(value, f"{prefix}{key}.")
            elif _RANDOM.fullmatch(str(key)) and type(value) is float and value > 0:
                yield f"{prefix}{key}"

    return list(within(transformers_config(json.loads(written)).to_dict(), ""))


def examined(config: ModelConfig, load_code: Callable[[], object] | None = None) -> ModelConfig:
    """Return the config with what running a shrunk copy shows. Raises `ModelError` if the model cannot train."""
    model = config.architecture
    assert isinstance(model, TransformersModel)
    return replace(config, architecture=replace(model, **_findings(model.written), load_code=load_code))


class _Reference(NamedTuple):
    """What Transformers computes for the shrunk model, one document at a time."""

    batch: TokenBatch
    losses: Tensor
    weights: Mapping[str, Tensor]
    gradients: Mapping[str, Tensor | None]
    block_outputs: Sequence[Sequence[Tensor]]  # for each document, each block's output


class _Mismatch(Exception):
    """A strategy gives other results than Transformers."""

    pass


@contextlib.contextmanager
def running_a_shrunk_copy() -> Iterator[None]:
    """Run quietly, from a fixed seed that leaves the caller's random numbers alone, and on one thread.

    The shrunk copy's operations are so small that threads would spend their time waiting for each other.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with quietly(), torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch.set_num_threads(threads)


@functools.lru_cache(maxsize=16)
def _findings(written: str) -> dict[str, Any]:
    """Examine the model of this config, and return the fields of its `TransformersModel` that this changes."""
    raw = json.loads(written)
    if keys := sources_of_randomness(written):
        raise ModelError(
            f"{', '.join(keys)} would draw random masks, which would depend on the layout; train without them, with "
            + " ".join(f"model.config.{key}=0.0" for key in keys)
        )
    if raw.get("output_router_logits"):
        raise ModelError(ROUTER_LOGITS_REFUSAL)
    with running_a_shrunk_copy(), torch.enable_grad():
        settings, model = shrunk_model(raw)
        small = TransformersFamily().read(settings)
        initialisation = _constructor_initialisation(TransformersFamily().read(raw), small, model)
        rule = logit_rule(model)
        expected = _run_in_transformers(model, small)
        with_packtrain_experts = _strategy_with_packtrain_experts(small, rule, expected)
        strategy, notes, uncalled = with_packtrain_experts or _fastest_strategy(
            _with_transformers_experts(small), rule, expected
        )
        mixing = _other_mixing(
            small if with_packtrain_experts else _with_transformers_experts(small), strategy, expected
        )
        strategy = replace(strategy, logits=rule_at_the_real_width(raw) or rule)  # a scale may depend on the width
    full_size = TransformersFamily().read(raw).architecture
    assert isinstance(full_size, TransformersModel)
    if full_size.routers and not with_packtrain_experts:
        full_size = full_size.with_transformers_experts()
        notes.append("its experts run in Transformers' own code, so they can be neither spread nor balanced")
    idle = [name for name, grad in expected.gradients.items() if grad is None and not _AN_EXPERT.search(name)]
    idle = [name for name in idle if name in full_size.table and full_size.table[name].trains]
    if idle:
        notes.append(f"{len(idle)} tensors, such as {idle[0]}, take no gradient and stay as they are")
    return initialisation | {
        "strategy": strategy,
        "routers": full_size.routers,
        "mixes_tokens_in": mixing,
        "notes": tuple(notes),
        "table": {name: spec.frozen() if name in idle else spec for name, spec in full_size.table.items()},
        "projections": {
            name: flag
            for name, flag in full_size.projections.items()
            if name not in uncalled and f"{name}.weight" not in idle
        },
    }


def _constructor_initialisation(config: ModelConfig, small: ModelConfig, model: Any) -> dict[str, Any]:
    """Return the fields of `TransformersModel` for the tensors that `_init_weights` leaves out.

    One that the model's constructor fills with a single number starts from that number.
    """
    assert isinstance(config.architecture, TransformersModel)
    skeleton = Skeleton(small.to_hf())
    derived = skeleton.derived_buffers
    custom = [name for name, spec in small.parameters.items() if spec.initial == "own"]
    left_out = [
        name for name, tensor in initialised_in_full(skeleton, [*custom, *derived], 0).items() if tensor.isnan().any()
    ]
    if unset := [name for name in left_out if name in derived]:
        raise ModelError(f"its _init_weights does not fill the buffer {unset[0]}, which no checkpoint holds; add that")
    made = model.state_dict()
    values = {name: made[name].unique() for name in left_out if name in config.parameters}
    constants = {name: tensor.item() for name, tensor in values.items() if len(tensor) == 1 and tensor.isfinite().all()}
    others = [name for name in values if name not in constants]
    return {"constants": constants, "not_drawable": (*config.architecture.not_drawable, *others)}


@torch.no_grad()
def perturb(model: nn.Module) -> None:
    """Add noise to the weights, so that no path is silent, as one behind a gate of zeros would be."""
    for parameter in model.parameters():
        inputs = math.prod(parameter.shape[1:] if parameter.ndim > 3 else parameter.shape[-1:])
        parameter.add_(torch.randn_like(parameter) * (0.1 if parameter.ndim < 2 else 0.5 * inputs**-0.5))


def _run_in_transformers(model: Any, small: ModelConfig) -> _Reference:
    """Compute the reference on random documents, and check that the model is causal, stateless and not random."""
    vocab_size = small.vocab_size
    perturb(model)
    tokens, labels = torch.randint(min(3, vocab_size - 1), vocab_size, (2, 1, sum(_LENGTHS)))
    positions = torch.cat([torch.arange(length) for length in _LENGTHS])[None]
    documents = tokens.split(_LENGTHS, 1)
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    block_outputs: list[list[Tensor]] = []
    for block in set(model.get_submodule(skeleton_to_read(small.written).blocks_name)):
        block.register_forward_hook(lambda _, __, out: block_outputs[-1].append(tree_leaves(out)[0].detach().clone()))

    def logits_of(document: Tensor) -> Tensor:
        block_outputs.append([])
        return model(input_ids=document, use_cache=False).logits[0].float()

    try:
        model.train()
        logits = [logits_of(document) for document in documents]
        losses = F.cross_entropy(torch.cat(logits), labels[0], reduction="none")
        losses.sum().backward()
        with torch.no_grad():
            again = logits_of(documents[0])
            with_another_end = logits_of(torch.cat((documents[0][:, :-1], documents[0][:, :1]), 1))
    except Exception as error:
        raise ModelError(f"Transformers cannot train a shrunk copy of it ({in_one_line(error)})") from None
    if changed := [name for name, tensor in model.state_dict().items() if not tensor.equal(weights[name])]:
        raise ModelError(f"its forward pass changes {changed[0]}, which would depend on the layout; use another model")
    if not are_close(again, logits[0]):
        raise ModelError("its forward pass is random, which would depend on the layout; turn its dropout off")
    if not are_close(with_another_end[:-1], logits[0][:-1]):
        raise ModelError("its tokens see later ones, so it is not causal; if it has is_decoder, set that to true")
    gradients = {name: tensor.grad for name, tensor in model.named_parameters(remove_duplicate=False)}
    return _Reference(
        build_batch(tokens, labels, positions),
        losses.detach(),
        weights,
        gradients,
        block_outputs[: len(documents)],
    )


def are_close(ours: Tensor, theirs: Tensor) -> bool:
    difference = (ours.detach().double() - theirs.detach().double()).norm()
    return bool(difference <= _LOSS_TOLERANCE * theirs.detach().double().norm())


# A strategy, the notes on it for the user, and the linear layers that the model does not call.
_Found = tuple[ForwardStrategy, list[str], set[str]]


def _with_transformers_experts(config: ModelConfig) -> ModelConfig:
    assert isinstance(config.architecture, TransformersModel)
    return replace(config, architecture=config.architecture.with_transformers_experts())


def _recurrent_classes(small: ModelConfig) -> tuple[str, ...]:
    modules = skeleton_to_read(small.written).modules.values()
    return tuple(dict.fromkeys(type(module).__name__ for module in modules if may_be_recurrent(module)))


def _packed_strategy(small: ModelConfig, rule: LogitRule, expected: _Reference) -> _Found:
    """Return the strategy that computes all documents in one pass, or raise if its results differ."""
    strategy = ForwardStrategy(logits=rule, recurrent=_recurrent_classes(small))
    strategy = replace(
        strategy, per_document_modules=_leaking_classes(_build_shard(small, strategy, expected), expected.batch)
    )
    shard = _build_shard(small, strategy, expected)
    calls = Counter[nn.Module]()
    for module in shard.modules():
        if isinstance(module, Experts):
            module.register_forward_pre_hook(lambda called, _: calls.update([called]))
    uncalled = _compare(shard, expected)
    if list(calls.values()) != [1] * len(small.routers):
        raise _Mismatch("it does not call each layer's experts once")
    notes = [
        f"{name} would not keep documents apart, and so gets one at a time" for name in strategy.per_document_modules
    ]
    return replace(strategy, attention=frozenset(shard.documents.attention_calls)), notes, uncalled


def _strategy_with_packtrain_experts(small: ModelConfig, rule: LogitRule, expected: _Reference) -> _Found | None:
    """Return the packed strategy with Packtrain's experts, or None if the model cannot use them."""
    if not small.routers:
        return None
    try:
        strategy, notes, uncalled = _packed_strategy(small, rule, expected)
    except Exception:  # its code may read the experts' tensors, or give them other rows than one for each token
        return None
    return replace(strategy, scores=_kind_of_scores(small, strategy, expected)), notes, uncalled


@torch.no_grad()
def _kind_of_scores(small: ModelConfig, strategy: ForwardStrategy, expected: _Reference) -> str | None:
    """Return whether the routers record "logits" or "probabilities", or None if they record neither."""
    skeleton = skeleton_to_read(small.written)
    names = {module: name for name, module in skeleton.modules.items()}
    shard = _build_shard(small, strategy, expected)
    seen: list[Any] = []
    for source in filter(None, (score_source(skeleton, router) for router in small.routers)):
        hook = functools.partial(lambda index, _, __, result: seen.append(result[index]), source[1])
        shard.model.get_submodule(names[source[0]]).register_forward_hook(hook)
    shard.hidden_states(expected.batch)
    shapes = [tuple(scores.flatten(0, -2).shape) for scores in seen if isinstance(scores, Tensor) and scores.ndim > 1]
    if shapes != [(len(expected.batch.tokens), router.experts) for router in small.routers]:
        return None
    are_probabilities = all(
        scores.min() >= 0 and are_close(scores.sum(-1), torch.ones(scores.shape[:-1])) for scores in seen
    )
    return "probabilities" if are_probabilities else "logits"


@torch.no_grad()
def _other_mixing(small: ModelConfig, strategy: ForwardStrategy, expected: _Reference) -> str | None:
    """Name whatever mixes tokens besides Packtrain's attention, or return None.

    If attention is all that mixes the tokens, then without it they may come in any order.
    """
    if not strategy.is_packed or strategy.per_document_modules or strategy.recurrent:
        return ", ".join(dict.fromkeys((*strategy.per_document_modules, *strategy.recurrent))) or "its own attention"
    shard = _build_shard(small, strategy, expected)
    shard.documents.mixes_tokens = False
    batch = expected.batch
    order = torch.randperm(len(batch.tokens))
    shuffled = replace(batch, tokens=batch.tokens[order], positions=batch.positions[order])
    return None if are_close(shard.hidden_states(shuffled), shard.hidden_states(batch)[order]) else "its other layers"


def _fastest_strategy(small: ModelConfig, rule: LogitRule, expected: _Reference) -> _Found:
    """Return the packed strategy if it is correct, and otherwise the one that runs a document at a time."""
    try:
        return _packed_strategy(small, rule, expected)
    except (_Mismatch, NotHonoured) as error:
        reason = str(error)
    except Exception:  # whatever it does with a mask that is None, or with an attention function that it does not know
        reason = "it cannot do without its own masks"

    strategy = ForwardStrategy(is_packed=False, logits=rule, recurrent=_recurrent_classes(small))
    try:
        uncalled = _compare(_build_shard(small, strategy, expected), expected)
    except Exception as error:
        problem = error if isinstance(error, _Mismatch | ModelError) else in_one_line(error)
        raise ModelError(f"a shrunk copy does not train here as in Transformers ({problem}); use another") from None
    return (
        strategy,
        [f"it runs with its own attention, one document at a time, which is slower, since {reason}"],
        uncalled,
    )


def _build_shard(small: ModelConfig, strategy: ForwardStrategy, expected: _Reference) -> TransformersShard:
    assert isinstance(small.architecture, TransformersModel)
    build = shard_builder(replace(small, architecture=replace(small.architecture, strategy=strategy)))
    shard = build(Execution(), StagePart(range(small.num_hidden_layers)))
    load_weights(shard, HeldWeights(expected.weights))
    return shard


@torch.no_grad()
def _leaking_classes(shard: TransformersShard, batch: TokenBatch) -> tuple[str, ...]:
    """Return the classes of the modules that give other results on one document at a time.

    The candidates are the blocks' children and the modules beside the blocks.
    """
    leaking: dict[str, None] = {}

    def check_for_leak(module: nn.Module, arguments: Any, options: Any, result: Any) -> None:
        try:
            by_document = shard.documents.one_at_a_time(module.forward, *arguments, **options)
            pairs = zip(tree_leaves(by_document), tree_leaves(result), strict=True)
            if not all(
                are_close(*pair) for pair in pairs if isinstance(pair[0], Tensor) and pair[0].shape == pair[1].shape
            ):
                leaking[type(module).__name__] = None
        except Exception:  # its arguments cannot be cut into documents; if it does leak, the comparison shows that
            return

    blocks = shard.blocks_used_whole()
    holder = next(
        parent_module
        for parent_module in shard.model.modules()
        if any(blocks[0] in child.children() for child in parent_module.children())
    )
    candidates = {type(child): child for parent in (holder, *blocks) for child in parent.children()}
    for kind, module in candidates.items():
        if kind is not Linear:
            module.register_forward_hook(check_for_leak, with_kwargs=True)
    shard.hidden_states(batch)
    return tuple(leaking)


def _compare_block_outputs(shard: TransformersShard, block_outputs: Sequence[Sequence[Tensor]]) -> None:
    """Add hooks that compare each block's output with Transformers', and then replace it with Transformers'.

    A deep model with random weights would otherwise amplify rounding until it looked like a wrong result.
    """
    calls = itertools.count()

    def compare_and_replace(_: nn.Module, __: Any, result: Any) -> None:
        call = next(calls)
        ours = tree_leaves(result)[0]
        by_document = [outputs[call] for outputs in block_outputs]
        theirs = (
            torch.cat([output.flatten() for output in by_document]) if ours.ndim == 1 else torch.cat(by_document, -2)
        )
        if not are_close(ours, theirs):
            raise _Mismatch("its blocks' outputs would differ from Transformers'")
        ours.data.copy_(theirs)

    for block in set(shard.blocks_used_whole()):
        block.register_forward_hook(compare_and_replace)


def _compare(shard: TransformersShard, expected: _Reference) -> set[str]:
    """Raise `_Mismatch` unless the shard's losses and gradients agree with the reference.

    Returns the names of the linear layers that were not called.
    """
    names = {module: name for name, module in shard.model.named_modules() if isinstance(module, Linear)}
    uncalled = {name for name in names.values() if not _AN_EXPERT.search(name)}
    for module in names:
        module.register_forward_pre_hook(lambda called, _: uncalled.discard(names[called]))
    _compare_block_outputs(shard, expected.block_outputs)
    losses = shard(expected.batch, score=lambda outputs: outputs.token_losses())
    if not are_close(losses, expected.losses):
        raise _Mismatch("its losses would differ from Transformers'")
    losses.sum().backward()
    squared_error = squared_norm = 0.0
    for parameter in shard.parameters():
        theirs = expected.gradients[sharding_of(parameter).slices[0].name]
        ours, theirs = (torch.zeros_like(parameter) if grad is None else grad for grad in (parameter.grad, theirs))
        squared_error += float((ours - theirs).square().sum())
        squared_norm += float(theirs.square().sum())
    if not math.sqrt(squared_error) <= GRADIENT_TOLERANCE * math.sqrt(squared_norm):
        raise _Mismatch("its gradients would differ from Transformers'")
    return uncalled
