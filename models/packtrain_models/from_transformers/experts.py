"""Packtrain's experts behind Transformers' `ExpertsInterface`. The routers stay the model's own."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from packtrain_models.config import ModelConfig
from packtrain_models.from_transformers.documents import Documents
from packtrain_models.from_transformers.skeleton import Skeleton
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.experts import Activation, build_experts
from packtrain_models.routing import Router

NAME = "packtrain"
_BIASES = ("e_score_correction_bias", "expert_bias")


def routers_of(skeleton: Skeleton, chosen: int) -> tuple[Router, ...]:
    """Return a router for each module of experts that uses Transformers' interface.

    The result is empty unless every such module is two projections around an activation.
    """
    routers = []
    for name, module in skeleton.modules.items():
        if not hasattr(module, "_apply_gate") or not hasattr(module, "has_gate"):
            continue
        stacks = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
        expected = {*stacks, *(f"{stack}_bias" for stack in stacks if module.has_bias)}
        held = dict(module.named_parameters())
        counts = {len(parameter) for parameter in held.values()}
        block = skeleton.block_of(name)
        is_plain = held.keys() == expected and len(counts) == 1 and not module.has_post_expert_norm
        if not is_plain or block is None or not 0 < chosen <= min(counts):
            return ()
        (experts,) = counts
        beside = (buffer for buffer in skeleton.stored_buffers if buffer.startswith(f"{name.rpartition('.')[0]}."))
        biases = (
            buffer for buffer in beside if buffer.endswith(_BIASES) and skeleton.buffers[buffer].shape == (experts,)
        )
        routers.append(Router(name, block, experts, chosen, next(biases, None)))
    return tuple(routers)


def score_source(skeleton: Skeleton, router: Router) -> tuple[nn.Module, int] | None:
    """Return the module that computes the router's scores, and their index in its result.

    Both come from the model's own description of how to record its `router_logits`.
    """
    recorded = (getattr(module, "_can_record_outputs", None) or {} for module in skeleton.modules.values())
    recorders = [
        outputs["router_logits"] for outputs in recorded if hasattr(outputs.get("router_logits"), "target_class")
    ]
    for module in skeleton.modules[router.name.rpartition(".")[0]].modules():
        for recorder in recorders:
            if type(module) is recorder.target_class and not any(map(_has_experts, module.children())):
                return module, recorder.index
    return None


def _has_experts(module: nn.Module) -> bool:
    return hasattr(module, "has_gate")


class RoutedExperts(nn.Module):
    """Packtrain's experts, in the place of the parameters of one of the model's modules of experts."""

    def __init__(
        self, config: ModelConfig, execution: Execution, router: Router, skeleton: Skeleton, scores: str | None
    ) -> None:
        """Build the experts of `router`. `scores` is as `ForwardStrategy.scores`."""
        super().__init__()
        module = skeleton.modules[router.name]
        self._router = router
        self._dtype = execution.dtype
        self._kind = scores
        self._scores: list[Tensor] = []
        if config.balance in ("sample", "global") and (source := score_source(skeleton, router)):
            source[0].register_forward_hook(lambda _, __, result: self._scores.append(result[source[1]]))
        activation = Activation(module._apply_gate if module.has_gate else module.act_fn.forward)
        self.experts = build_experts(config, execution, router, activation)

    def _probabilities(self, recorded: Tensor) -> Tensor:
        scores = recorded.float().flatten(0, -2)
        if self._kind == "probabilities":
            return scores
        if self._router.stored_bias:  # as in DeepSeek-V3's balancing loss
            scores = scores.sigmoid()
            return scores / scores.sum(1, keepdim=True)
        return scores.softmax(1)

    def forward(self, documents: Documents, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        routing = documents.current.routing
        assert routing is not None
        recorded = self._scores[-1:]
        self._scores.clear()
        chosen, weights = routing.mask_padding_and_add_balance_loss(
            self._router, chosen, weights.float(), lambda: self._probabilities(*recorded)
        )
        return self.experts(x.to(self._dtype), weights, chosen, routing).to(x.dtype)


def _experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return module.routed(module.packed_documents, hidden_states, top_k_index, top_k_weights)


ExpertsInterface.register(NAME, _experts_forward)
