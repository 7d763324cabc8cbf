"""What the families that Packtrain implements itself have in common: the keys of their configs, and refusing others."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.families.rope_settings import with_flat_rope_keys, with_rope_stated_once
from packtrain_models.families.settings import ConfigReader
from packtrain_models.parts.decoder import Decoder

_READ = {
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "model_type",
    "architectures", "num_key_value_heads", "head_dim", "rms_norm_eps", "initializer_range", "max_position_embeddings",
    "tie_word_embeddings", "rope_theta", "rope_scaling", "rope_parameters", "pad_token_id",
}  # fmt: skip
# Keys whose other values would change the maths in ways that are not implemented.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "is_encoder_decoder": (False,),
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


@dataclass(frozen=True)
class NativeFamily:
    """A `Family` with Packtrain's own layers. `describe` turns its config into a `Decoder`."""

    model_type: str
    architecture: str  # Transformers' class
    describe: Callable[[ConfigReader], Decoder]
    keys: Collection[str] = ()  # those that `describe` reads, beside the common ones
    defaults: Mapping[str, Any] = field(default_factory=dict)  # where Transformers' differ from those of its Llama
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # further keys with only these values

    def read(self, raw: Mapping[str, Any]) -> ModelConfig:
        self._refuse_unimplemented(raw)
        settings = ConfigReader({**self.defaults, **raw}, self.model_type)
        vocab_size = settings.positive("vocab_size", int)
        decoder = self.describe(settings)
        pad = settings.raw.get("pad_token_id")
        common = {
            "max_position_embeddings": settings.positive("max_position_embeddings", int, 2048),
            "initializer_range": settings.positive("initializer_range", float, 0.02),
            "tie_word_embeddings": settings.flag("tie_word_embeddings"),
            "pad_token_id": pad if isinstance(pad, int) and 0 <= pad < vocab_size else None,
        }
        written = json.dumps({"architectures": [self.architecture], **settings.written, **common})
        return ModelConfig(written, decoder, self.model_type, vocab_size, decoder.hidden_size, **common)

    def unread_keys(self, raw: Mapping[str, Any]) -> list[str]:
        known = {*_READ, *_INERT, *_FIXED, *self.keys, *self.fixed}
        stated = (key for key, value in raw.items() if value is not None and not key.startswith("_"))
        return [key for key in stated if key not in known]

    def overridden(self, raw: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        replaced = ("rope_theta", "rope_scaling") if "rope_parameters" in changes else ()
        return {key: value for key, value in with_rope_stated_once(raw).items() if key not in replaced} | dict(changes)

    def shrunk(self, raw: Mapping[str, Any], layers: int) -> dict[str, Any]:
        has_a_factor_for_each_column = "long_factor" in (raw.get("rope_scaling") or {})
        head_dim = raw["head_dim"] if has_a_factor_for_each_column else 8
        return {
            **raw,
            "hidden_size": head_dim * raw["num_attention_heads"],
            "head_dim": head_dim,
            "intermediate_size": min(raw["intermediate_size"], 509),
            "num_hidden_layers": min(raw["num_hidden_layers"], layers),
        }

    def _refuse_unimplemented(self, raw: Mapping[str, Any]) -> None:
        if raw.get("architectures") and str(raw["architectures"]).lower() != str([self.architecture]).lower():
            raise ModelError(f"architectures {raw['architectures']} is not implemented; {self.architecture} is")
        for key, allowed in {**_FIXED, **self.fixed}.items():
            if key not in self.keys and raw.get(key) is not None and raw[key] not in allowed:
                fix = f"only {allowed[0]!r} is" if allowed else "use a model without it"
                is_random = "drop" in key or "jitter" in key
                other = "" if is_random else ". With model.implementation=transformers, Transformers' layers are used"
                raise ModelError(f"{key} = {raw[key]!r} is not implemented; {fix}{other}")
        for key in self.unread_keys(raw):
            close = difflib.get_close_matches(key, [*_READ, *self.keys], n=1, cutoff=0.9)
            if close or (raw[key] and _SUGGESTS_MATHS.search(key) and not _SUGGESTS_SPEED.search(key)):
                fix = f"did you mean {close[0]}?" if close else "override it with null if it has no bearing on training"
                raise ModelError(f"{key} is not a config key that Packtrain implements; {fix}")


class SlidingFamily(NativeFamily):
    """A native family whose sliding and global layers each have a rotary embedding of their own."""

    def read(self, raw: Mapping[str, Any]) -> ModelConfig:
        return super().read(with_flat_rope_keys(raw))

    def overridden(self, raw: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        return super().overridden(with_flat_rope_keys(raw), changes)
