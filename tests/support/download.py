"""Fetch the models that the tests marked `hub` use, and Transformers 4, so that the tests themselves can run offline.

Each file is asked for by name, as Transformers does, since a mirror of the hub may not list a model's files.
"""

import subprocess
import sys
from pathlib import Path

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
TRANSFORMERS_4 = Path(sys.prefix, "transformers-4")  # for PYTHONPATH, to read exports as older servers do

if __name__ == "__main__":
    for model in MODELS:
        for name in FILES:
            print(hf_hub_download(model, name))
    for name in set(FILES) - {"special_tokens_map.json"}:
        print(hf_hub_download("distilbert/distilgpt2", name))
    for name in (
        *FILES,
        "added_tokens.json",
        "chat_template.json",
        "preprocessor_config.json",
        "processor_config.json",
    ):
        print(hf_hub_download("HuggingFaceTB/SmolVLM-256M-Instruct", name))
    if not TRANSFORMERS_4.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target"]
        packages = "transformers==4.57.6", "huggingface-hub<1", "tokenizers==0.22.*"
        subprocess.run([*install, TRANSFORMERS_4, *packages], check=True)
