"""Sampling from a run or a Hugging Face model."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from packtrain.checkpoint.references import is_run
from packtrain.data.documents.records import Message
from packtrain.errors import InputError
from packtrain.model.files import model_config, multimodal_config, tokenizer_folder, weights_folder
from packtrain.recipe.sections import Model
from packtrain.sdk.run import Run


def generate(target: str, prompt: str, max_tokens: int, temperature: float, seed: int, raw: bool) -> str:
    return next(generate_each(target, [prompt], max_tokens, temperature, seed, raw))


def generate_each(
    target: str, prompts: Sequence[str | list[Message]], max_tokens: int, temperature: float, seed: int, raw: bool
) -> Iterator[str]:
    """With Transformers, as the exported model's users will: a run is exported to a temporary folder first.

    Each prompt gets the answer that it would get alone.
    """
    with tempfile.TemporaryDirectory() as scratch:
        model = Model(source=str(Run(target).export(Path(scratch) / "model")) if is_run(target) else target)
        if is_run(target):
            model = model.model_copy(update=Run(target).recipe.model.how_it_is_built)
        folder = weights_folder(model, model_config(model))
        tokenizer_at = tokenizer_folder(model)

        import torch
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

        device = "cuda" if torch.cuda.is_available() else "cpu"
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_at, trust_remote_code=False)
        loader = AutoModelForImageTextToText if multimodal_config(model) else AutoModelForCausalLM
        dtype = "auto" if device == "cuda" else torch.float32
        network = loader.from_pretrained(folder, dtype=dtype, trust_remote_code=False).to(device)
    is_chat = bool(tokenizer.chat_template) and not raw
    if not is_chat and not all(isinstance(prompt, str) for prompt in prompts):
        raise InputError("a prompt is a conversation, which needs the model's chat template; give it as text")
    for prompt in prompts:
        if is_chat:
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            inputs = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
        else:
            inputs = tokenizer(prompt, return_tensors="pt")
        if not (length := inputs["input_ids"].shape[1]):
            raise InputError("the prompt is empty; give some text to continue")
        torch.manual_seed(seed)
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        ids = network.generate(inputs["input_ids"].to(device), max_new_tokens=max_tokens, **sampling)
        yield tokenizer.decode(ids[0, length:], skip_special_tokens=True)
