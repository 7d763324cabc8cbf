"""Finding the scale and the cap that a Transformers model applies to the result of its output layer."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from packtrain_models.architecture import LogitRule
from packtrain_models.errors import ModelError
from packtrain_models.from_transformers.skeleton import Skeleton, quietly, transformers_config
from packtrain_models.from_transformers.whole_model import make_whole_model


@torch.no_grad()
def logit_rule(model: Any) -> LogitRule:
    """Find the scale and the cap that the model applies to its logits, by replacing its output layer's result."""
    head = model.get_output_embeddings()
    products = torch.linspace(-60, 60, head.out_features)
    products[:2] = torch.tensor([2.0**-12, 2.0**40])
    tokens = torch.arange(3, 5, device=head.weight.device)[None]
    with head.register_forward_hook(lambda _, __, out: products.expand(out.shape).clone()):
        # Without a cache, Transformers reads the positions' values, which the meta device does not have.
        logits = model.eval()(input_ids=tokens, use_cache=tokens.is_meta).logits[0, -1].float()
    if logits.shape == products.shape:
        scale = float(f"{logits[0] / products[0]:.6g}")
        cap = float(logits[1]) if logits[1] < products[1] * scale / 2 else None
        rule = LogitRule(scale, cap)
        if torch.allclose(logits, rule.logits_of(products), rtol=1e-5, atol=1e-6):
            return rule
    raise ModelError("it changes its logits in another way than by a scale or a cap, which is not implemented")


def _rule_without_blocks(model: Any, blocks: Iterable[nn.Module]) -> LogitRule | None:
    """Remove these lists' blocks from a model on the meta device, and find its rule. Return None if it cannot run."""
    for each in blocks:
        each._modules.clear()
    try:
        return logit_rule(model)
    except ModelError:
        raise
    except (RuntimeError, AttributeError, LookupError, TypeError, ValueError):
        return None


def rule_at_the_real_width(raw: Mapping[str, Any]) -> LogitRule | None:
    """Find the rule of the model at its real size, or return None if it does not run on the meta device."""
    skeleton = Skeleton(raw)
    return _rule_without_blocks(skeleton.model, [skeleton.modules[skeleton.blocks_name]])


@functools.lru_cache(maxsize=16)
def check_the_added_output_layer(whole_json: str, text_json: str) -> None:
    """Raise `ModelError` unless the output layer in `text_alone` gives the logits that this image-text model does."""
    text = json.loads(text_json)
    if type(transformers_config(text)) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return
    model = make_whole_model(json.loads(whole_json), "meta")
    with quietly():
        blocks = [each for each in model.get_decoder().children() if isinstance(each, nn.ModuleList)]
        rule = _rule_without_blocks(model, blocks)
        if rule is None or rule != rule_at_the_real_width(text):
            raise ModelError(
                f"{type(model).__name__} computes its logits in a way that is not implemented for its text model "
                "alone; use another model"
            )
