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

    Each prompt gets the answer that it would get alone. Each is shown all of `images`, which are paths.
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

        device = "cuda" if torch.cuda.is_available() else "cpu"
        loader = AutoModelForImageTextToText if multimodal_config(model) else AutoModelForCausalLM
        dtype = "auto" if device == "cuda" else torch.float32
        network = loader.from_pretrained(folder, dtype=dtype, trust_remote_code=False).to(device)
    for ids in encoded:
        torch.manual_seed(seed)
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        inputs = _with_pixels(ids, pictures, codec.images) if codec.images else {"input_ids": torch.tensor([ids])}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs = {name: x.to(device, network.dtype if x.is_floating_point() else None) for name, x in inputs.items()}
        answer = network.generate(**inputs, max_new_tokens=max_tokens, **sampling)
        yield codec.tokenizer.decode(answer[0, len(ids) :].tolist(), skip_special_tokens=True)


def _as_a_conversation(prompt: str | Conversation) -> Conversation:
    return Conversation([{"role": "user", "content": prompt}], []) if isinstance(prompt, str) else prompt


def _with_pixels(ids: Sequence[int], pictures: Sequence[Any], images: ImageCodec) -> dict[str, Any]:
    """Return the model's inputs for a prompt whose ids have marks for these pictures."""
    import torch

    processor = images.files.processor
    inputs = dict(processor.inputs(processor.marker * len(pictures), pictures, return_tensors="pt"))
    marked = torch.from_numpy(is_image(np.array([ids])))
    kinds = {name: marked.long() for name in inputs if name.endswith("token_type_ids")}
    return inputs | kinds | {"input_ids": torch.tensor([ids]).masked_fill(marked, processor.placeholder)}
