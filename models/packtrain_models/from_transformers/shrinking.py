"""A narrow copy of any Transformers config, by the names that its keys have by convention.

The widths and the numbers of heads shrink by one ratio, and the size of a head stays. So the equations that a model
demands between them still hold, and so do RoPE's lists, which have an entry for each column of a head.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import torch

from packtrain_models.errors import ModelError
from packtrain_models.from_transformers.skeleton import in_one_line, make_model, quietly, transformers_config

CHOSEN_EXPERTS = re.compile(r"num_experts_per_tok(en)?|(moe_|router_)?top_?k(_experts)?|moe_k|num_selected_experts")
VOCABULARY = 263
SHORT = 5  # in the copy, the value of every length past which a model acts differently, such as a window's
_LARGEST = 1 << 28  # parameters in the copy
_NARROW = 128  # a hidden size that needs no shrinking
_LENGTHS = re.compile(r".*window(_size)?|attention_chunk_size|floor_scale|index_topk")
_HEADS = re.compile(r"(.*_)?(n|num)_(.*_)?heads?(_.*)?|.*_(attention|kv)_heads|num_query_groups")
_WIDTHS = re.compile(
    r".*(hidden_size|embed(ding)?_(dim|size)|embed_proj_dim|n_embd|d_model|emb_dim|d_ssm|lru_width|block_dim|conv_dim)"
)
_INNER_WIDTHS = re.compile(r".*(intermediate|ffn|ff_dim|d_ff|dff|n_inner|d_inner|moe_latent).*")
_EXPERTS = re.compile(r"(?!.*shared).*experts|zero_expert_num")
_MOST = (
    (CHOSEN_EXPERTS, 2),
    (re.compile(r".*_topk_group|num_limited_groups"), 1),
    (re.compile(r"topk_group|(mamba_|ssm_)?n_?groups"), 1),
    (re.compile(r"n_group"), 2),
    (_EXPERTS, 8),
    (re.compile(r".*lora_rank|.*state_size|mamba_d_state|hidden_size_per_layer_input"), 16),
    (re.compile(r"(mamba_)?chunk_size"), 16),
)


def shrunk_config(raw: Mapping[str, Any], keeps_the_lengths: bool = False) -> dict[str, Any]:
    """Return only the config of `shrunk_model`."""
    return shrunk_model(raw, keeps_the_lengths)[0]


def shrunk_model(raw: Mapping[str, Any], keeps_the_lengths: bool = False) -> tuple[dict[str, Any], Any]:
    """Return the config of the narrowest copy that Transformers can run, and that model with random weights.

    Unless it `keeps_the_lengths`, its vocabulary is small, and a document of a few tokens outgrows its windows.
    """
    config = transformers_config(raw)
    full = config.to_dict()
    text = config.get_text_config()
    hidden = getattr(text, "hidden_size", _NARROW)
    heads = vars(text).get(text.attribute_map.get("num_attention_heads", "num_attention_heads"))
    problem = "none is small enough"
    for ratio, widest_inner in itertools.product(_ratios(hidden, heads), (_NARROW, math.inf)):
        shrunk = _shrunk(full, ratio, widest_inner, keeps_the_lengths)
        small = {key: value for key, value in shrunk.items() if not key.startswith("_")}
        try:
            if sum(parameter.numel() for parameter in make_model(small, "meta").parameters()) > _LARGEST:
                continue
            with quietly(), torch.no_grad():
                model = make_model(small, "cpu").eval()
                model(input_ids=torch.arange(3, 6)[None], use_cache=False)
            return small, model
        except Exception as error:
            problem = in_one_line(error)
    raise ModelError(
        f"no shrunk copy of it runs in Transformers ({problem}), so it cannot be checked; use another model"
    )


def _ratios(hidden: int, heads: Any) -> Iterator[Fraction]:
    """Yield the factors by which to try shrinking the widths and the numbers of heads."""
    if hidden <= _NARROW:
        yield Fraction(1)
    elif isinstance(heads, int):
        counts = [count for count in range(2, 9) if heads % count == 0 and hidden * count % heads == 0]
        yield from (Fraction(count, heads) for count in dict.fromkeys((*counts, 2, 4, 8)))
    else:
        yield from (Fraction(size, hidden) for size in (_NARROW, 2 * _NARROW))


def _shrunk(
    settings: Mapping[Any, Any], ratio: Fraction, widest_inner: float, keeps_the_lengths: bool
) -> dict[Any, Any]:
    def changed(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return _shrunk(value, ratio, widest_inner, keeps_the_lengths)
        if isinstance(value, list | tuple):
            return [changed(key, each) for each in value]
        if type(value) is not int or value <= 0:
            return value
        if not keeps_the_lengths:
            if "vocab" in key:
                return min(value, VOCABULARY)
            if re.search(r"token_(id|index)|_index$", key) and value >= VOCABULARY:
                return 1
            if _LENGTHS.fullmatch(key) or (key == "original_max_position_embeddings" and has_long_rope):
                return min(value, SHORT)
        for pattern, most in _MOST:
            if pattern.fullmatch(key):
                return min(value, most)
        if _INNER_WIDTHS.fullmatch(key) and value > 16:  # a smaller number is a multiple of the hidden size
            return max(round(min(float(value * ratio), widest_inner) / 8), 2) * 8
        if _WIDTHS.fullmatch(key) or (_HEADS.fullmatch(key) and not key.endswith(("dim", "size"))):
            return max(round(value * ratio), 1)
        return value

    has_long_rope = "long_factor" in str(settings)
    return {key: changed(str(key), value) for key, value in settings.items()}
