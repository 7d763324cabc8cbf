"""Sampling from a run or a Hugging Face model."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from packtrain.checkpoint.references import is_run
from packtrain.data.cache.files import cache_root
from packtrain.data.documents.image_fields import TextRecord, with_marks
from packtrain.data.documents.records import Conversation
from packtrain.data.documents.tokenizer import load_codec
from packtrain.data.images.codec import ImageCodec
from packtrain.data.images.decoding import MOST_PIXELS, bytes_of, decoded, name_of
from packtrain.data.images.marks import StoredImage
from packtrain.data.tasks.encoding import Encoder
from packtrain.data.tasks.reading import naming
from packtrain.errors import InputError
from packtrain.model.files import model_config, multimodal_config, tokenizer_folder, weights_folder
from packtrain.model.vision import ProcessorFiles, has_a_tower
from packtrain.recipe.data import LONGEST_SAMPLE
from packtrain.recipe.model import Model
from packtrain.sdk.run import Run
from packtrain.storage.location import Location
from packtrain_models.image_marks import is_image

_MOST_PROMPTS = 32  # in a batch
_MOST_TOKENS = 8192  # in a batch of several prompts, with the padding and the answers


def generate(target: str, prompt: str, max_tokens: int, temperature: float, seed: int, raw: bool) -> str:
    return next(generate_each(target, [prompt], max_tokens, temperature, seed, raw))


def generate_each(
    target: str,
    prompts: Sequence[str | Conversation],
    max_tokens: int,
    temperature: float,
    seed: int,
    raw: bool,
    images: Sequence[str] = (),
) -> Iterator[str]:
    """Yield an answer to each prompt, generated with Transformers as the exported model's users will.

    A run is exported to a temporary folder first.

    Prompts share a batch only where that changes nothing but the rounding, so each gets the answer that it would get
    alone. Each is shown all of `images`, which are paths.
    """
    with tempfile.TemporaryDirectory() as scratch:
        model = Model(source=str(Run(target).export(Path(scratch) / "model")) if is_run(target) else target)
        if is_run(target):
            model = model.model_copy(update=Run(target).recipe.model.how_it_is_built)
        if images and (raw or not has_a_tower(model)):
            raise InputError("--image needs an image-text model, and its chat template; remove --image or any --raw")
        model = model.model_copy(update={"vision": "frozen"}) if images else model
        config = model_config(model)
        folder = weights_folder(model, config)
        codec = load_codec(tokenizer_folder(model), None, cache_root())
        is_chat = bool(codec.template) and not raw
        if not is_chat and not all(isinstance(prompt, str) for prompt in prompts):
            raise InputError("a prompt is a conversation, which needs the model's chat template; give it as text")
        with naming("--image"):
            pictures = [decoded(bytes_of(path, Location.of(Path.cwd())), MOST_PIXELS, name_of(path)) for path in images]
            shown = TextRecord(None, [StoredImage("0", *each.size).mark for each in pictures])
            prompts = [with_marks(_as_a_conversation(each), shown) for each in prompts] if images else prompts
        codec = replace(codec, images=ImageCodec(ProcessorFiles.of(model), MOST_PIXELS)) if images else codec
        encoder = Encoder(codec, LONGEST_SAMPLE, config.vocab_size)
        encoded = []
        for number, prompt in enumerate(prompts, 1):
            with naming(f"prompt {number}"):
                encoded.append(encoder.prompt(prompt, is_chat, max_tokens))

        import torch
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        from packtrain.sampling.transformers_engine import kernel_options

        device = "cuda" if torch.cuda.is_available() else "cpu"
        loader = AutoModelForImageTextToText if multimodal_config(model) else AutoModelForCausalLM
        dtype = "auto" if device == "cuda" else torch.float32
        network = loader.from_pretrained(folder, dtype=dtype, trust_remote_code=False, **kernel_options(config))
        network.to(device)
    settings = network.generation_config
    ends = set(np.atleast_1d(settings.eos_token_id).tolist())
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    # A batch shares its random numbers. Recurrent layers, LongRoPE and these two settings would notice its padding.
    is_plain = config.implementation == "native" and config.prefix_limit == 0
    apart = temperature or images or not is_plain or settings.no_repeat_ngram_size or settings.min_length
    for batch in _batches(encoded, 1 if apart else _MOST_PROMPTS, max_tokens):
        torch.manual_seed(seed)
        inputs = _with_pixels(batch[0], pictures, codec.images) if codec.images else _padded(batch)
        inputs = {name: x.to(device, network.dtype if x.is_floating_point() else None) for name, x in inputs.items()}
        rows = network.generate(**inputs, max_new_tokens=max_tokens, **sampling)
        for answer in rows[:, inputs["input_ids"].shape[1] :].tolist():
            length = next((count for count, token in enumerate(answer, 1) if token in ends), len(answer))
            yield codec.tokenizer.decode(answer[:length], skip_special_tokens=True)


def _batches(prompts: Sequence[Sequence[int]], most_prompts: int, max_tokens: int) -> Iterator[list[Sequence[int]]]:
    """Cut the prompts into batches, keeping their order."""
    batch: list[Sequence[int]] = []
    for prompt in prompts:
        tokens = (len(batch) + 1) * (max(map(len, [*batch, prompt])) + max_tokens)
        if batch and (len(batch) == most_prompts or tokens > _MOST_TOKENS):
            yield batch
            batch = []
        batch.append(prompt)
    if batch:
        yield batch


def _padded(prompts: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Pad each prompt on the left with its own first token, so that a repetition penalty sees no other tokens."""
    import torch

    longest = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([[ids[0]] * (longest - len(ids)) + list(ids) for ids in prompts]),
        "attention_mask": torch.tensor([[0] * (longest - len(ids)) + [1] * len(ids) for ids in prompts]),
    }


def _as_a_conversation(prompt: str | Conversation) -> Conversation:
    return Conversation([{"role": "user", "content": prompt}], []) if isinstance(prompt, str) else prompt


def _with_pixels(ids: Sequence[int], pictures: Sequence[Any], images: ImageCodec) -> dict[str, Any]:
    """Return the model's inputs for a prompt whose ids have marks for these pictures."""
    import torch

    processor = images.files.processor
    inputs = dict(processor.inputs(processor.marker * len(pictures), pictures, return_tensors="pt"))
    marked = torch.from_numpy(is_image(np.array([ids])))
    kinds = {name: marked.long() for name in inputs if name.endswith("token_type_ids")}
    return inputs | kinds | _padded(torch.tensor([ids]).masked_fill(marked, processor.placeholder).tolist())
