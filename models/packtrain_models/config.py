"""The model's shape, read from and written as a Transformers config. Imports no torch."""

from __future__ import annotations

import difflib
import functools
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from packtrain_models.parameters import EMBEDDING, FINAL_NORM, OUTPUT, ParameterTable, Split, TensorSpec, is_adapter

IGNORE = -100  # the label of a token that has no target, as in Transformers


class ModelError(ValueError):
    """A config or a weights folder that cannot be used as it is."""


_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_READ = {
    *_SIZES, "model_type", "architectures", "num_key_value_heads", "head_dim", "rms_norm_eps", "initializer_range",
    "max_position_embeddings", "tie_word_embeddings", "attention_bias", "mlp_bias", "rope_theta", "rope_scaling",
    "rope_parameters", "sliding_window", "use_sliding_window", "max_window_layers", "layer_types", "pad_token_id",
    "no_rope_layers", "no_rope_layer_interval",
}  # fmt: skip
# Keys whose other values would change the maths in ways that are not implemented.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "is_encoder_decoder": (False,),
    "quantization_config": (),
    "auto_map": (),
    "transformers_weights": (),
}
# Keys that have no bearing on training.
_INERT = {
    "bos_token_id", "eos_token_id", "torch_dtype", "dtype", "transformers_version", "transformers.js_config",
    "use_cache", "pretraining_tp", "is_llama_config", "max_length", "max_sequence_length", "unsloth_version",
    "unsloth_fixed", "return_dict", "output_hidden_states", "output_attentions", "chunk_size_feed_forward",
    "id2label", "label2id", "problem_type", "attn_implementation",
}  # fmt: skip
# Any other key is passed over, as Transformers does, unless its name suggests that other code would act on it.
_SUGGESTS_MATHS = re.compile(
    r"expert|moe|router|softcap|multiplier|scal(e|ar|ing)|rope|rotary|alibi|position|drop|window|clip|norm|bias|rank"
    r"|latent|head|layer|activation|_act|embed|residual|causal|bidirectional|mup|quant|sparse|mamba|ssm|vision|audio|z_loss"
)
_SUGGESTS_SPEED = re.compile(r"checkpoint|recompute|fus(e|ion)|flash|kernel|parallel_(enabled|size)|cache|token_id$")
_SMOLLM3_DEFAULTS = {
    "tie_word_embeddings": True,
    "rope_theta": 2000000.0,
    "num_key_value_heads": 4,
    "sliding_window": None,
}
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow", "truncate"),
}


@dataclass(frozen=True)
class Rope:
    """Rotary embedding settings, under Transformers' names."""

    rope_theta: float = 10000.0
    rope_type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192
    attention_factor: float = 1.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True


@dataclass(frozen=True)
class ModelConfig:
    """One model for every family; the families differ only in these options."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    initializer_range: float
    tie_word_embeddings: bool
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    windows: tuple[int | None, ...]  # for each layer, how many positions a token sees; None is all
    pad_token_id: int | None  # as in Transformers, looking this token up gives its embedding no gradient
    layers_without_rope: tuple[int, ...] = ()
    new_tokens: tuple[int, ...] = ()  # their rows start from the mean of the others
    initial_vocab_size: int | None = None  # that of the initial weights, where there are new tokens
    parameter_changes: tuple[tuple[str, TensorSpec], ...] = ()
    lora_scale: float = 1.0

    @classmethod
    def from_hf(cls, raw: Mapping[str, Any]) -> ModelConfig:
        """Read a Transformers 4 or 5 config, refusing by name whatever is not implemented."""
        family = _family(raw)
        _refuse_unimplemented(raw)
        if family == "smollm3":
            raw = {**_SMOLLM3_DEFAULTS, **raw}
        sizes = {key: _positive(raw, key, int) for key in _SIZES}
        heads, hidden = sizes["num_attention_heads"], sizes["hidden_size"]
        kv_heads = _positive(raw, "num_key_value_heads", int, heads)
        head_dim = _positive(raw, "head_dim", int, 128 if family == "qwen3" else hidden // heads)
        if heads % kv_heads:
            raise ModelError(f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})")
        if head_dim % 2:
            raise ModelError(f"head_dim is {head_dim}, but RoPE needs an even one; change it or hidden_size")
        if family == "llama" and hidden % heads:
            raise ModelError(f"hidden_size ({hidden}) must be a multiple of num_attention_heads ({heads})")
        attention_bias, mlp_bias = _flag(raw, "attention_bias"), _flag(raw, "mlp_bias")
        if attention_bias and family not in ("llama", "qwen3", "smollm3"):
            raise ModelError(f"attention_bias is not an option of model_type {family}; remove it")
        if mlp_bias and family not in ("llama", "smollm3"):
            raise ModelError(f"mlp_bias is not an option of model_type {family}; remove it")
        pad, without_rope = raw.get("pad_token_id"), _layers_without_rope(raw, family, sizes["num_hidden_layers"])
        return cls(
            model_type=family,
            num_key_value_heads=kv_heads,
            head_dim=head_dim,
            max_position_embeddings=_positive(raw, "max_position_embeddings", int, 2048),
            rms_norm_eps=_positive(raw, "rms_norm_eps", float, 1e-6),
            initializer_range=_positive(raw, "initializer_range", float, 0.02),
            tie_word_embeddings=_flag(raw, "tie_word_embeddings"),
            rope=_rope(raw),
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias,
            mlp_bias=mlp_bias,
            qk_norm=family == "qwen3",
            windows=_windows(raw, family, sizes["num_hidden_layers"], without_rope),
            layers_without_rope=without_rope,
            pad_token_id=pad if isinstance(pad, int) and 0 <= pad < sizes["vocab_size"] else None,
            **sizes,
        )

    def to_hf(self) -> dict[str, Any]:
        """A config that Transformers 4 and 5 both read."""
        plain = (*_SIZES, "model_type", "num_key_value_heads", "head_dim", "max_position_embeddings", "rms_norm_eps")
        raw = {key: getattr(self, key) for key in (*plain, "initializer_range", "tie_word_embeddings", "pad_token_id")}
        raw |= {"architectures": [_ARCHITECTURES[self.model_type]], "hidden_act": "silu"}
        raw["rope_theta"] = self.rope.rope_theta
        if keys := _ROPE_KEYS[self.rope.rope_type]:
            raw["rope_scaling"] = {key: asdict(self.rope)[key] for key in ("rope_type", *keys)}
        if self.model_type in ("llama", "qwen3", "smollm3"):
            raw["attention_bias"] = self.output_bias
        window = next(filter(None, self.windows), None)
        if self.model_type in ("llama", "smollm3"):
            raw["mlp_bias"] = self.mlp_bias
        if self.model_type == "smollm3":
            raw["no_rope_layers"] = [int(n not in self.layers_without_rope) for n in range(self.num_hidden_layers)]
        if self.model_type != "llama":
            raw["sliding_window"] = window
        if self.model_type in ("qwen2", "qwen3", "smollm3"):
            raw["use_sliding_window"] = window is not None
            raw["layer_types"] = ["sliding_attention" if each else "full_attention" for each in self.windows]
        return raw

    @functools.cached_property
    def base_parameters(self) -> dict[str, TensorSpec]:
        """Those of Transformers' model of this config."""
        hidden, inner = self.hidden_size, self.intermediate_size
        q, kv = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        norm = TensorSpec((hidden,), Split.WHOLE_BETWEEN_LAYERS, initial="ones")
        layer = {"input_layernorm.weight": norm}
        for name, rows, columns, split, bias in (
            ("self_attn.q_proj", q, hidden, Split.QUERY_ROWS, self.qkv_bias),
            ("self_attn.k_proj", kv, hidden, Split.KV_ROWS, self.qkv_bias),
            ("self_attn.v_proj", kv, hidden, Split.KV_ROWS, self.qkv_bias),
            ("self_attn.o_proj", hidden, q, Split.QUERY_COLUMNS, self.output_bias),
            ("mlp.gate_proj", inner, hidden, Split.MLP_ROWS, self.mlp_bias),
            ("mlp.up_proj", inner, hidden, Split.MLP_ROWS, self.mlp_bias),
            ("mlp.down_proj", hidden, inner, Split.MLP_COLUMNS, self.mlp_bias),
        ):
            layer[f"{name}.weight"] = TensorSpec((rows, columns), split)
            if bias:
                added_after_the_sum = split in (Split.QUERY_COLUMNS, Split.MLP_COLUMNS)
                bias_split = Split.WHOLE_BETWEEN_LAYERS if added_after_the_sum else split
                layer[f"{name}.bias"] = TensorSpec((rows,), bias_split, initial="zeros")
        layer["post_attention_layernorm.weight"] = norm
        if self.qk_norm:
            head_norm = TensorSpec((self.head_dim,), Split.WHOLE_FOR_HEADS, initial="ones")
            layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = head_norm
        vocabulary = TensorSpec((self.vocab_size, hidden), Split.VOCABULARY_ROWS)
        table = {EMBEDDING: replace(vocabulary, layer="input")}
        for index in range(self.num_hidden_layers):
            table |= {f"model.layers.{index}.{name}": replace(spec, layer=index) for name, spec in layer.items()}
        table[FINAL_NORM] = norm
        if not self.tie_word_embeddings:
            table[OUTPUT] = vocabulary
        return table

    @functools.cached_property
    def parameters(self) -> ParameterTable:
        return self.base_parameters | dict(self.parameter_changes)

    @functools.cached_property
    def added_parameters(self) -> list[str]:
        """Those that an objective has added."""
        return [name for name in self.parameters if name not in self.base_parameters and not is_adapter(name)]

    def with_new_tokens(self, ids: tuple[int, ...]) -> ModelConfig:
        """The embeddings grow, unless they have spare rows for these."""
        if not ids:
            return self
        size = max(self.vocab_size, max(ids) + 1)
        resized = dict.fromkeys((EMBEDDING, OUTPUT), (size, self.hidden_size))
        changes = tuple(
            (name, replace(spec, shape=resized.get(name, spec.shape))) for name, spec in self.parameter_changes
        )
        return replace(
            self, vocab_size=size, new_tokens=ids, initial_vocab_size=self.vocab_size, parameter_changes=changes
        )

    def initial_shape(self, name: str) -> tuple[int, ...]:
        if self.initial_vocab_size and name in (EMBEDDING, OUTPUT):
            return self.initial_vocab_size, self.hidden_size
        return self.parameters[name].shape

    def with_parameters(self, changes: ParameterTable) -> ModelConfig:
        """With further tensors, which the output layer then holds, or with some of its own frozen."""
        for name, spec in changes.items():
            if name in self.parameters and spec not in (self.parameters[name], self.parameters[name].frozen()):
                raise ModelError(f"{name} is one of the model's own tensors, which can only be frozen")
            if name not in self.parameters and (spec.split, spec.layer) != (Split.WHOLE, "output"):
                raise ModelError(f"{name} is added to the model, so it must be whole and belong to the output layer")
        return replace(self, parameter_changes=(*self.parameter_changes, *changes.items()))

    @functools.cached_property
    def parameter_count(self) -> int:
        return sum(spec.size for spec in self.parameters.values())

    @functools.cached_property
    def layer_weights(self) -> int:
        """Elements in one layer's own matrices."""
        return sum(spec.size for spec in self.base_parameters.values() if spec.layer == 0 and len(spec.shape) > 1)

    @functools.cached_property
    def first_trained_layer(self) -> int:
        """The backward pass ends there: -1 for the embeddings, and the number of layers for the output."""
        ends = {"input": -1, "output": self.num_hidden_layers}
        places = (ends.get(str(spec.layer), spec.layer) for spec in self.parameters.values() if spec.trains)
        return int(min(places, default=self.num_hidden_layers))

    @functools.cached_property
    def layer_passes(self) -> list[tuple[int, int]]:
        """For each layer: its multiplications for a token, forward and backward, and the passes through attention."""
        passes = [1 + (layer >= self.first_trained_layer) for layer in range(self.num_hidden_layers)]
        products = [0] * self.num_hidden_layers
        for spec in self.parameters.values():
            if isinstance(spec.layer, int) and len(spec.shape) > 1:
                products[spec.layer] += spec.size * (passes[spec.layer] + spec.trains)
        return [(count, 2 * each - 1) for count, each in zip(products, passes, strict=True)]

    @property
    def output_trains(self) -> bool:
        return self.parameters[EMBEDDING if self.tie_word_embeddings else OUTPUT].trains

    @functools.cached_property
    def token_flops(self) -> int:
        """Of the layers' products for one token, forward and backward."""
        return 2 * sum(products for products, _ in self.layer_passes)

    @functools.cached_property
    def _attention_passes(self) -> Counter[int | None]:
        """By window, over all layers."""
        passes = Counter[int | None]()
        for (_, count), window in zip(self.layer_passes, self.windows, strict=True):
            passes[window] += count
        return passes

    def attention_flops(self, lengths: list[int]) -> int:
        # Twice the query-key pairs: causal attention is half the square, less what a window hides.
        pairs = sum(
            passes * sum(n * n - max(n - (window or n), 0) ** 2 for n in lengths)
            for window, passes in self._attention_passes.items()
        )
        return 2 * pairs * self.num_attention_heads * self.head_dim

    def flops(self, lengths: list[int], trained: int, shared: int = 0) -> int:
        """Model FLOPs, forward and backward, for documents of these lengths with `trained` tokens scored.

        `shared` tokens repeat another document's beginning, and go through attention alone.
        """
        output = 2 * (2 + self.output_trains) * self.vocab_size * self.hidden_size * trained
        return self.token_flops * (sum(lengths) - shared) + self.attention_flops(lengths) + output


def _family(raw: Mapping[str, Any]) -> str:
    family = raw.get("model_type", "llama")
    if not isinstance(family, str) or family not in _ARCHITECTURES:
        raise ModelError(f"model_type {family!r} is not implemented; use one of {', '.join(_ARCHITECTURES)}")
    if raw.get("architectures") and str(raw["architectures"]).lower() != str([_ARCHITECTURES[family]]).lower():
        raise ModelError(f"architectures {raw['architectures']} is not implemented; {_ARCHITECTURES[family]} is")
    return family


def _refuse_unimplemented(raw: Mapping[str, Any]) -> None:
    for key, value in raw.items():
        if key in _FIXED and value is not None and value not in _FIXED[key]:
            fix = f"only {_FIXED[key][0]!r} is" if _FIXED[key] else "use a model without it"
            raise ModelError(f"{key} = {value!r} is not implemented; {fix}")
    for key in unread_keys(raw):
        close = difflib.get_close_matches(key, _READ, n=1, cutoff=0.9)
        if close or (raw[key] and _SUGGESTS_MATHS.search(key) and not _SUGGESTS_SPEED.search(key)):
            fix = f"did you mean {close[0]}?" if close else "override it with null if it has no bearing on training"
            raise ModelError(f"{key} is not a config key that Packtrain implements; {fix}")


def unread_keys(raw: Mapping[str, Any]) -> list[str]:
    known = _READ | _INERT | _FIXED.keys()
    return [key for key, value in raw.items() if key not in known and not key.startswith("_") and value is not None]


def _positive(raw: Mapping[str, Any], key: str, kind: type, default: float | None = None) -> Any:
    value: Any = default if raw.get(key) is None else raw[key]
    if value is None:
        raise ModelError(f"{key} is missing")
    if type(value) not in (int, kind) or not 0 < value < math.inf:
        raise ModelError(f"{key} is {value!r}; it must be a positive {'whole ' if kind is int else ''}number")
    return kind(value)


def _flag(raw: Mapping[str, Any], key: str) -> bool:
    if not isinstance(raw.get(key), bool | None):
        raise ModelError(f"{key} is {raw[key]!r}; it must be true or false")
    return bool(raw.get(key))


def with_rope_stated_once(raw: Mapping[str, Any]) -> dict[str, Any]:
    """As `rope_theta` and `rope_scaling`, from whichever of the old and the new keys Transformers would go by."""
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(raw.get(key), Mapping | None):
            raise ModelError(f"{key} is {raw[key]!r}; it must be a mapping")
    scaling = dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    theta = {} if (inner := scaling.pop("rope_theta", None)) is None else {"rope_theta": inner}
    return {key: value for key, value in raw.items() if key != "rope_parameters"} | theta | {"rope_scaling": scaling}


def _rope(raw: Mapping[str, Any]) -> Rope:
    raw = with_rope_stated_once(raw)
    given = raw["rope_scaling"] | {"rope_theta": raw.get("rope_theta")}
    kind = given.get("rope_type") or given.get("type") or "default"
    if not isinstance(kind, str) or kind not in _ROPE_KEYS:
        raise ModelError(f"rope_type {kind!r} is not implemented; use one of {', '.join(_ROPE_KEYS)}")
    if kind == "yarn":
        given = _with_yarn_defaults(given, raw)
    for key in given.keys() - {"type", "rope_type", "rope_theta", *_ROPE_KEYS[kind]}:
        if (key, given[key]) != ("partial_rotary_factor", 1):
            raise ModelError(f"the RoPE setting {key} is not implemented for rope_type {kind}; remove it")
    kinds = {key: type(getattr(Rope, key)) for key in _ROPE_KEYS[kind]}
    scaling = {key: _flag(given, key) if each is bool else _positive(given, key, each) for key, each in kinds.items()}
    return Rope(_positive(given, "rope_theta", float, 10000.0), kind, **scaling)


def _with_yarn_defaults(given: dict[str, Any], raw: Mapping[str, Any]) -> dict[str, Any]:
    """As Transformers works them out. They are exported written out, so that a longer context changes none."""
    given = {key: value for key, value in given.items() if value is not None and key != "finetuned"}
    longest = _positive(raw, "max_position_embeddings", int, 2048)
    original = _positive(given, "original_max_position_embeddings", int, longest)
    factor = _positive(given, "factor", float, longest / original)
    scales = given.pop("mscale", None), given.pop("mscale_all_dim", None)
    growth = 0.1 * math.log(max(factor, 1))
    attention = (1 + growth * scales[0]) / (1 + growth * scales[1]) if all(scales) else 1 + growth
    defaults = {"attention_factor": attention, "beta_fast": 32, "beta_slow": 1, "truncate": True}
    return defaults | given | {"factor": factor, "original_max_position_embeddings": original}


def _layers_without_rope(raw: Mapping[str, Any], family: str, layers: int) -> tuple[int, ...]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that uses RoPE."""
    if family != "smollm3":
        if key := next((key for key in ("no_rope_layers", "no_rope_layer_interval") if raw.get(key)), None):
            raise ModelError(f"{key} is not an option of model_type {family}; remove it")
        return ()
    if (uses := raw.get("no_rope_layers")) is None:
        interval = _positive(raw, "no_rope_layer_interval", int, 4)
        return tuple(range(interval - 1, layers, interval))
    if not isinstance(uses, list) or len(uses) < layers:
        raise ModelError(f"no_rope_layers must have a 0 or a 1 for each of the {layers} layers")
    return tuple(index for index in range(layers) if not uses[index])


def _windows(raw: Mapping[str, Any], family: str, layers: int, without_rope: tuple[int, ...]) -> tuple[int | None, ...]:
    window = None if raw.get("sliding_window", 4096) is None else _positive(raw, "sliding_window", int, 4096)
    if family in ("llama", "mistral"):
        for key in ("layer_types", "use_sliding_window", *(("sliding_window",) if family == "llama" else ())):
            if raw.get(key) and not (
                key == "layer_types" and family == "llama" and set(raw[key]) == {"full_attention"}
            ):
                raise ModelError(f"{key} is not an option of model_type {family}; remove it")
        return (window if family == "mistral" else None,) * layers
    window = window if _flag(raw, "use_sliding_window") else None
    if not (kinds := raw.get("layer_types")) and family == "smollm3":
        return tuple(window if index in without_rope else None for index in range(layers))
    if not kinds:
        return tuple(window if index >= raw.get("max_window_layers", 28) else None for index in range(layers))
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ModelError(f"layer_types {sorted(unknown)} is not implemented; full_attention and sliding_attention are")
    if len(kinds) < layers:
        raise ModelError(f"layer_types names {len(kinds)} layers but num_hidden_layers is {layers}; name them all")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds[:layers])
