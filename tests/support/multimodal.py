"""Tiny checkpoints that hold a vision tower beside the language model."""

import json

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support import reference
from tests.support.other_models import SMALL
from tests.support.tiny_models import DENSE

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

MULTIMODAL = {
    "gemma3": (DENSE["gemma3"], VISION | {"image_size": 28, "patch_size": 14}),
    "mistral3": (DENSE["ministral3"], VISION | {"head_dim": 8}),
    "qwen3_5": (SMALL["qwen3_5_text"], {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}),
    "gemma4": (SMALL["gemma4_text"], VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}),
}


def multimodal(folder, name):
    torch.manual_seed(0)
    text, vision = json.loads(json.dumps(MULTIMODAL[name]))
    config = AutoConfig.for_model(name, text_config=text, vision_config=vision)
    reference.calmed(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def load_multimodal(folder):
    model, found = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(found.values())
    return model
