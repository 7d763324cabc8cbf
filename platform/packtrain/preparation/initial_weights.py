"""What is refused or warned of in the initial weights, before they are trained."""

from __future__ import annotations

import json
import warnings
from collections.abc import Sequence
from pathlib import Path

from packtrain.data.documents.tokenizer import Codec
from packtrain.errors import InputError
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.files.hf_folder import ADAPTER_CONFIG, read_json
from packtrain_models.files.stored_weights import refuse_a_wrong_tie, untrained_tokens, unused_tensors
from packtrain_models.published import is_multimodal


def check_base(recipe: Recipe, config: ModelConfig, folder: Path, codec: Codec, end_tokens: Sequence[int]) -> None:
    """`end_tokens` are those that the data's answers end with."""
    if (folder / ADAPTER_CONFIG).exists() and not (recipe.lora and recipe.lora.source):
        raise InputError(
            f"model.source: {folder} also holds an adapter, which Transformers would apply; set lora.source to that "
            "folder too, or move the adapter out of it"
        )
    try:
        if "tie_word_embeddings" not in recipe.model.config:
            refuse_a_wrong_tie(config, folder)
    except ModelError as error:
        raise InputError(f"model.source: {error}") from None
    is_kept_in_exports = is_multimodal(read_json(folder / "config.json"))
    unused = [name for name in unused_tensors(config, folder) if "language_model." in name or not is_kept_in_exports]
    if unused:
        more = f" and {len(unused) - 3:,} more" if len(unused) > 3 else ""
        text = f"model.source: the config has no place for {', '.join(unused[:3])}{more}, so they are not loaded"
        warnings.warn(text, stacklevel=1)
    frozen = [] if config.output_trains else [token for token in end_tokens if token not in config.new_tokens]
    if frozen and (stuck := untrained_tokens(config, folder, frozen, codec.special_tokens)):
        names = [codec.special_tokens[token] for token in stuck]
        warnings.warn(
            f"the base model was never trained to say {', '.join(names)}, and its output layer is frozen, so it cannot "
            f"learn to stop there; start with model.reset_tokens='{json.dumps(names)}', which trains those rows",
            stacklevel=1,
        )
