"""An image-text model's own processor, for images alone, and always on Pillow so that torchvision changes nothing."""

from __future__ import annotations

import importlib
import inspect
import json
import pickle
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from PIL import Image
from torch import Tensor
from transformers import AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES, processor_class_from_name

from packtrain_models.errors import ModelError
from packtrain_models.from_transformers.skeleton import in_one_line, quietly, transformers_config

_PROCESSOR = "processor_config.json"
_IMAGE_PROCESSOR = "preprocessor_config.json"


@dataclass(frozen=True)
class PixelMaker:
    """The image processor with the options that the whole processor gives it. It is all that a rank needs."""

    image_processor: Any
    options: Mapping[str, Any]

    def __call__(self, image: Image.Image) -> dict[str, Tensor]:
        made = self.image_processor([image], **{**self.options, "return_tensors": "pt"})
        return {name: values for name, values in made.items() if isinstance(values, Tensor)}


def load_processor(folder: Path) -> Any:
    """Load a folder's processor without its parts for video and audio, which may need further libraries."""
    stated = [_settings(folder / name) for name in (_PROCESSOR, _IMAGE_PROCESSOR)]
    usual = PROCESSOR_MAPPING_NAMES.get(_settings(folder / "config.json").get("model_type"))
    name = next(filter(None, (each.get("processor_class") for each in stated)), usual)
    if not (kind := name and _processor_class(name)):
        raise ModelError(f"Transformers has no processor {name or 'for it'}; use another model")
    parts = dict.fromkeys(kind.get_attributes())
    parts["image_processor"] = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    parts["tokenizer"] = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    accepted = inspect.signature(kind).parameters
    options = {key: value for key, value in stated[0].items() if key in accepted}
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(**options | parts)


def _processor_class(name: str) -> Any:
    """Return the class of this name. Pixtral's wants torchvision only for a function that its Pillow twin has too."""
    kind = processor_class_from_name(name)
    if name != "PixtralProcessor" or not getattr(kind, "is_dummy", False):
        return kind
    package = "transformers.models.pixtral"
    sys.modules[f"{package}.image_processing_pixtral"] = importlib.import_module(
        f"{package}.image_processing_pil_pixtral"
    )
    try:
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[f"{package}.image_processing_pixtral"]


def _settings(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


class Processor:
    """Says which text stands for an image. `files` are the model's config and its tokenizer's and processor's files.

    `changes` are the recipe's `model.processor`, and `changed_files` are the processor's files with those in them.
    """

    def __init__(self, files: Mapping[str, bytes], changes: Mapping[str, Any]) -> None:
        if not files.keys() & {_PROCESSOR, _IMAGE_PROCESSOR}:
            raise ModelError(f"it has no {_IMAGE_PROCESSOR}; save the model's processor into its folder")
        self._processor = _loaded(files)
        self.changed_files = _changed(files, changes, self._processor)
        if changes:
            self._processor = _loaded({**files, **self.changed_files})
        config = transformers_config(json.loads(files["config.json"]))
        self.marker: str = getattr(self._processor, "image_token", "")  # what a chat template writes for an image
        self.placeholder: int = getattr(config, "image_token_id", -1)  # the id whose embedding a feature replaces
        if not (self.marker and isinstance(self.marker, str) and isinstance(self.placeholder, int)):
            raise ModelError("its processor has no token that stands for an image; use another model")
        ends = (getattr(self._processor, f"vision_{end}_token", None) or "" for end in ("start", "end"))
        self.written_marker = self.marker.join(ends)  # for a template that takes only text

    def inputs(self, text: str, images: Sequence[Image.Image], **options: Any) -> Any:
        """Return the processor's own result for one text, which has a `marker` for each image."""
        try:
            with quietly():
                return self._processor(text=[text], images=[*images] or None, add_special_tokens=False, **options)
        except Exception as error:
            raise ModelError(f"the model's processor refuses the image ({in_one_line(error)})") from None

    def expansion(self, image: Image.Image) -> tuple[str, int]:
        """Return the text that replaces the `marker` for this image, and the number of placeholders in that text."""
        found = self.inputs(self.marker, [image], return_text_replacement_offsets=True)
        if not any(found.get("text_replacement_offsets") or ()):
            raise ModelError("its processor does not say which text it writes for an image; use another model")
        return found["text_replacement_offsets"][0][0]["replacement"], [*found["input_ids"][0]].count(self.placeholder)

    def pixel_maker(self) -> bytes:
        """Return a pickled `PixelMaker`, with the options that the processor is seen to pass on."""
        images = self._processor.image_processor
        with mock.patch.object(images, "preprocess", wraps=images.preprocess) as preprocess:
            self.inputs(self.marker, [Image.new("RGB", (64, 64), "red")])
        return pickle.dumps(PixelMaker(images, dict(preprocess.call_args.kwargs)))


def _loaded(files: Mapping[str, bytes]) -> Any:
    with tempfile.TemporaryDirectory() as scratch, quietly():
        for name, content in files.items():
            Path(scratch, name).write_bytes(content)
        try:
            return load_processor(Path(scratch))
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(f"Transformers cannot load its processor ({in_one_line(error)})") from None


def _changed(files: Mapping[str, bytes], changes: Mapping[str, Any], processor: Any) -> dict[str, bytes]:
    """Write each change into the settings of the processor or of its image processor, whichever has that key."""
    if not changes:
        return {}
    stated = {name: json.loads(files.get(name, b"{}")) for name in (_PROCESSOR, _IMAGE_PROCESSOR)}
    own = inspect.signature(type(processor)).parameters.keys() - {*processor.get_attributes(), "kwargs"}
    of_images = processor.image_processor.valid_kwargs.__annotations__.keys()
    image_settings = [each for each in (stated[_PROCESSOR].get("image_processor"), stated[_IMAGE_PROCESSOR]) if each]
    stated[_PROCESSOR].pop("chat_template", None)  # it would hide the one that is trained
    for key, value in changes.items():
        if key not in own | of_images:
            raise ModelError(f"model.processor has {key}, but its settings are {', '.join(sorted(own | of_images))}")
        for settings in [stated[_PROCESSOR]] * (key in own) + image_settings * (key in of_images):
            settings[key] = value
    return {name: json.dumps(settings, indent=2).encode() for name, settings in stated.items() if settings}
