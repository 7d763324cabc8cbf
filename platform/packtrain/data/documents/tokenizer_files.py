"""The files that an exported model needs beside its weights, in forms that every reader of the base's takes too."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packtrain.data.documents.tokenizer import Codec
from packtrain.model.files import TOKENIZER_FILES
from packtrain_models.files.hf_folder import read_json

_SETTINGS = "tokenizer_config.json"
_GENERATION = "generation_config.json"
_ADDED = "added_tokens.json"
_OF_A_TOKEN = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


def tokenizer_files(codec: Codec, folder: Path | None, end_tokens: Sequence[int] = ()) -> dict[str, bytes]:
    """Return an export's tokenizer files, with the added tokens, the trained template and the tokens to stop at."""
    names = [name for name in (_GENERATION, *TOKENIZER_FILES) if folder and (folder / name).exists()]
    files = {name: (folder / name).read_bytes() for name in names if folder}

    def stated(name: str) -> dict[str, Any]:
        return read_json(folder / name) if folder and name in names else {}

    changes: dict[str, dict[str, Any]] = {_SETTINGS: {}}
    if folder is None:
        changes[_SETTINGS] |= {"tokenizer_class": "PreTrainedTokenizerFast", **codec.specials}
    if folder is None or codec.added_tokens:
        files["tokenizer.json"] = codec.definition.encode()
    if codec.added_tokens:
        tokens = codec.tokenizer.get_added_tokens_decoder().items()
        listed = {str(number): {key: getattr(token, key) for key in _OF_A_TOKEN} for number, token in tokens}
        changes[_SETTINGS]["added_tokens_decoder"] = listed
        if {"tokenizer.model", _ADDED} & {*names}:  # SentencePiece's readers look for them there
            changes[_ADDED] = {token: codec.tokenizer.token_to_id(token) for token in codec.added_tokens}
    if codec.named_templates:  # a chat_template.jinja would hide all but the default one
        templates = ({"default": codec.template} if codec.template else {}) | codec.named_templates
        changes[_SETTINGS]["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    elif codec.template:
        files["chat_template.jinja"] = codec.template.encode()
        if stated(_SETTINGS).get("chat_template") != codec.template:  # llama.cpp prefers this one
            changes[_SETTINGS]["chat_template"] = codec.template
    files |= {name: json.dumps(stated(name) | each, indent=2).encode() for name, each in changes.items() if each}
    files |= codec.images.files.for_an_export if codec.images else {}
    if end_tokens:
        generation = stated(_GENERATION)
        stated_eos = generation.get("eos_token_id", codec.eos)
        ends = [*end_tokens, *(stated_eos if isinstance(stated_eos, list) else [stated_eos])]
        generation |= {"eos_token_id": [end for end in dict.fromkeys(ends) if end is not None]}
        generation.pop("_from_model_config", None)  # or Transformers may take config.json's ids instead
        files[_GENERATION] = json.dumps(generation, indent=2).encode()
    return files
