"""The scalar head of a reward model: its place in the parameter table, and in the files that Transformers loads."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packtrain.checkpoint.model_folder import write_files
from packtrain_models.adapters import vocabulary_modules
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.parameters import TensorSpec

HEAD = "score.weight"  # as Transformers' sequence classifiers name it
_TOKENIZER_CONFIG = "tokenizer_config.json"


def classifier_of(model_type: str) -> str | None:
    """Return the name of Transformers' class that puts such a head on this type of model, if there is one."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(model_type)


def with_a_reward_head(config: ModelConfig) -> ModelConfig:
    """Add the head, and freeze what only the output layer has, since a reward model never uses that."""
    if not classifier_of(config.model_type):
        raise ModelError(
            f"Transformers has no sequence classifier for model_type {config.model_type}, so nothing could load the "
            "reward model; use another model"
        )
    output = f"{vocabulary_modules(config)[1]}."
    unused = {name: spec.frozen() for name, spec in config.parameters.items() if name.startswith(output)}
    return config.with_parameters(unused | {HEAD: TensorSpec((1, config.hidden_size))})


def is_a_reward_model(config: ModelConfig) -> bool:
    return HEAD in config.added_parameters


def is_a_classifiers_config(published: Mapping[str, Any]) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in published.get("architectures") or ())


def as_a_classifier(
    described: Mapping[str, Any], files: Mapping[str, bytes]
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return a reward model's config.json and tokenizer files, given those of its language model.

    Transformers scores a conversation at its last token that is not the padding token. So if conversations end with
    the tokenizer's padding token, another special token takes over that role.
    """
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        write_files({**files, "config.json": json.dumps(described).encode()}, Path(folder))
        tokenizer = AutoTokenizer.from_pretrained(folder)
    last = {tokenizer.eos_token_id}
    if tokenizer.chat_template:
        exchange = [{"role": role, "content": "Yes."} for role in ("user", "assistant")]
        last = {tokenizer.apply_chat_template(exchange, return_dict=False)[-1]}
    special = (number for number, token in tokenizer.added_tokens_decoder.items() if token.special)
    candidates = (tokenizer.pad_token_id, *special)
    pad = next((each for each in candidates if each not in (None, *last) and each < described["vocab_size"]), None)
    settings = json.loads(files.get(_TOKENIZER_CONFIG, b"{}"))
    settings["pad_token"] = None if pad is None else tokenizer.convert_ids_to_tokens(pad)
    changes = {
        "architectures": [classifier_of(described["model_type"])],
        "id2label": {"0": "LABEL_0"},
        "label2id": {"LABEL_0": 0},
        "pad_token_id": pad,
    }
    return {**described, **changes}, {**files, _TOKENIZER_CONFIG: json.dumps(settings, indent=2).encode()}
