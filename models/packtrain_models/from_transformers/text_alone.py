"""A causal language model around a text model that Transformers has only inside an image-text model, as Qwen3-VL's."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn
from transformers import MODEL_MAPPING, Cache, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from packtrain_models.architecture import LogitRule


def is_an_inner_text_model(config: Any) -> bool:
    """Whether this is the config of a multimodal model's decoder. CLIP's text encoder and its like have no RoPE."""
    return config.model_type.endswith("_text") and type(config) in MODEL_MAPPING and hasattr(config, "rope_parameters")


def _scaled_and_capped(products: Tensor, config: Any) -> Any:
    """Apply the text model's settings that only the image-text model around it reads."""
    scale = getattr(config, "output_multiplier", 1.0) / getattr(config, "logits_scaling", 1.0)
    return LogitRule(scale, getattr(config, "final_logit_softcapping", None)).logits_of(products)


@functools.cache
def causal_model_class(config_class: type) -> Any:
    """Return a class that has the text model as `model`, and an output layer as `lm_head`."""
    text_model = MODEL_MAPPING[config_class]
    base: Any = next(each for each in text_model.__mro__[1:] if issubclass(each, PreTrainedModel))

    class TextModelForCausalLM(base, GenerationMixin):
        _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.model = text_model(config)
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
            self.post_init()

        # `generate` gives a model only the arguments that its signature names.
        def forward(
            self,
            input_ids: Tensor,
            attention_mask: Tensor | None = None,
            position_ids: Tensor | None = None,
            cache: Cache | None = None,
            logits_to_keep: int = 0,
            **options: Any,
        ) -> CausalLMOutputWithPast:
            outputs = self.model(
                input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids, cache=cache, **options
            )
            products = self.lm_head(outputs.last_hidden_state[:, -logits_to_keep:])
            return CausalLMOutputWithPast(logits=_scaled_and_capped(products, self.config), cache=outputs.cache)

    TextModelForCausalLM.config_class = config_class
    # Transformers reads the source of a model's module to tell which kernels it can take.
    TextModelForCausalLM.__module__ = text_model.__module__
    return TextModelForCausalLM
