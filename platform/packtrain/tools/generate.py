"""Sampling from a run or a Hugging Face model."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from packtrain.checkpoint.references import is_run
from packtrain.data.cache.files import cache_root
from packtrain.data.documents.records import Conversation
from packtrain.data.documents.tokenizer import load_codec
from packtrain.data.tasks.encoding import Encoder
from packtrain.data.tasks.reading import naming
from packtrain.errors import InputError
from packtrain.model.files import model_config, multimodal_config, tokenizer_folder, weights_folder
from packtrain.recipe.sections import LONGEST_SAMPLE, Model
from packtrain.sdk.run import Run


def generate(target: str, prompt: str, max_tokens: int, temperature: float, seed: int, raw: bool) -> str:
    return next(generate_each(target, [prompt], max_tokens, temperature, seed, raw))


def generate_each(
    target: str, prompts: Sequence[str | Conversation], max_tokens: int, temperature: float, seed: int, raw: bool
) -> Iterator[str]:
    """Yield an answer to each prompt, generated with Transformers as the exported model's users will.

    A run is exported to a temporary folder first.

    Each prompt gets the answer that it would get alone.
    """
    with tempfile.TemporaryDirectory() as scratch:
        model = Model(source=str(Run(target).export(Path(scratch) / "model")) if is_run(target) else target)
        if is_run(target):
            model = model.model_copy(update=Run(target).recipe.model.how_it_is_built)
        config = model_config(model)
        folder = weights_folder(model, config)
        codec = load_codec(tokenizer_folder(model), None, cache_root())
        is_chat = bool(codec.template) and not raw
        if not is_chat and not all(isinstance(prompt, str) for prompt in prompts):
            raise InputError("a prompt is a conversation, which needs the model's chat template; give it as text")
        encoder = Encoder(codec, LONGEST_SAMPLE, config.vocab_size)
        encoded = []
        for number, prompt in enumerate(prompts, 1):
            with naming(f"prompt {number}"):
                encoded.append(encoder.prompt(prompt, is_chat, max_tokens))

        import torch
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        device = "cuda" if torch.cuda.is_available() else "cpu"
        loader = AutoModelForImageTextToText if multimodal_config(model) else AutoModelForCausalLM
        dtype = "auto" if device == "cuda" else torch.float32
        network = loader.from_pretrained(folder, dtype=dtype, trust_remote_code=False).to(device)
    for ids in encoded:
        torch.manual_seed(seed)
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        inputs = torch.tensor([ids], device=device)
        answer = network.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=max_tokens, **sampling)
        yield codec.tokenizer.decode(answer[0, len(ids) :].tolist(), skip_special_tokens=True)
