"""The settings of LLaMA-Factory and Axolotl that say how a model is trained on images."""

from __future__ import annotations

from packtrain.tools.convert.conversion import Conversion

OF_LLAMA_FACTORY = dict.fromkeys(("freeze_vision_tower", "freeze_multi_modal_projector"), "model.vision")
OF_AXOLOTL = dict.fromkeys(("processor_type", "freeze_mm_modules"), "model.vision")
_SIZES = ("image_max_pixels", "image_min_pixels", "image_size", "image_resize_algorithm")


def convert_llama_factory(it: Conversion) -> None:
    """LLaMA-Factory freezes both parts by default, and with LoRA trains no projector that it is not told to save."""
    trains_the_projector = not it.get("freeze_multi_modal_projector", True) and it.get("finetuning_type") == "full"
    if not it.get("freeze_vision_tower", True):
        it.keys["model.vision"] = "all"
        if not trains_the_projector:
            it.note("to do", "freeze_vision_tower", "the projector trains too; to keep it, name it in model.freeze")
    elif trains_the_projector:
        it.keys["model.vision"] = "projector"
    _note_the_sizes(it)


def convert_axolotl(it: Conversion) -> None:
    """Axolotl trains on images where a processor is named, and without an adapter it then trains every part."""
    if it.get("processor_type"):
        is_frozen = any(it.get(name) for name in ("adapter", "freeze_mm_modules", "unfrozen_parameters"))
        it.keys["model.vision"] = "frozen" if is_frozen else "all"
        if it.get("adapter") and "lora_target_modules" not in it:
            it.note("to do", "processor_type", "LoRA is on the text model alone; model.vision=all adds the tower")
    _note_the_sizes(it)


def _note_the_sizes(it: Conversion) -> None:
    for name in (name for name in _SIZES if name in it):
        it.note("to do", name, "the model's own processor resizes the images; change its settings in model.processor")
