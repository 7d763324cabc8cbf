"""Fetch the models that the tests marked `hub` use, so that the tests themselves can run offline.

Each file is asked for by name, as Transformers does, since a mirror of the hub may not list a model's files.
"""

from huggingface_hub import hf_hub_download

MODELS = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = (
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)

for model in MODELS:
    for name in FILES:
        print(hf_hub_download(model, name))
