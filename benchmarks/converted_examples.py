"""How many of Axolotl's and LLaMA-Factory's example configs `convert` turns into a recipe that means the same.

python -m benchmarks.converted_examples AXOLOTL/examples LLAMA_FACTORY/examples [--files]

Each folder must lie in its checkout, where its configs find their DeepSpeed files and datasets. A config is ranked by
the gravest difference that `convert` reports for it. No model or hub dataset is fetched, and nothing is trained.
"""

import argparse
import contextlib
import fnmatch
import json
import re
import tempfile
from collections import defaultdict
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from packtrain import InputError, Recipe
from packtrain.tools.convert.command import convert
from packtrain.tools.convert.conversion import Note

DEVICES = 8


class Difference(IntEnum):
    NONE = 0
    NUMBER_FORMATS = 1
    PACKING = 2
    TEMPLATE = 3
    OTHER = 4
    REFUSED = 5


ROWS = {
    Difference.NONE: "Nothing differs",
    Difference.NUMBER_FORMATS: "... but the bits in which weights or AdamW's state are kept",
    Difference.PACKING: "... and that records are packed, so a batch holds more",
    Difference.TEMPLATE: "... and perhaps the template or the special tokens",
    Difference.OTHER: "The recipe loads, whatever differs",
}
SETTINGS = {
    Difference.NUMBER_FORMATS: "load_in_8bit quantization_bit *double_quant* quantize_moe_experts pure_bf16 fp8*",
    Difference.PACKING: "packing sample_packing",
    Difference.TEMPLATE: "*template special_tokens.* tokenizer_use_mistral_common columns.query",
}
# Packtrain refuses these checkpoints when it reads them, which `convert` does not do.
UNREADABLE_WEIGHTS = re.compile("gptq|awq|aqlm|nvfp4", re.IGNORECASE)


class Outcome(NamedTuple):
    file: Path
    has_images: bool
    difference: Difference
    causes: tuple[str, ...]


def trains(settings: dict[str, Any]) -> bool:
    """Return whether this is a training config, and not one for inference, merging, a cluster or Accelerate."""
    return "base_model" in settings or "train_dataset" in settings or bool(settings.get("do_train"))


def media(settings: dict[str, Any]) -> set[str]:
    """Return which of images, videos and audios the config's datasets have."""
    if "base_model" in settings:
        if not (settings.get("processor_type") and settings.get("skip_prepare_dataset")):
            return set()
        paths = " ".join(each["path"] for each in settings["datasets"])
        return {"audios" if "audio" in paths else "images"}
    if "train_dataset" in settings:  # LLaMA-Factory's v1 format
        return {"images"} if "multimodal" in settings["train_dataset"] else set()
    known = json.loads(Path("data/dataset_info.json").read_text())
    entries = [known.get(name.strip(), {}) for name in str(settings.get("dataset", "")).split(",")]
    return {part for entry in entries for part in entry.get("columns", ())} & {"images", "videos", "audios"}


def difference_of(note: Note, settings: dict[str, Any]) -> Difference:
    if note.verdict in ("translated", "no effect"):
        return Difference.NONE
    if note.verdict == "unconverted":
        return Difference.REFUSED
    if note.setting in ("optim", "optimizer") and re.fullmatch(r"\w*adamw\w*_[48]bit", settings[note.setting]):
        return Difference.NUMBER_FORMATS
    for difference, globs in SETTINGS.items():
        if any(fnmatch.fnmatchcase(note.setting, glob) for glob in globs.split()):
            return difference
    return Difference.OTHER


def judge(file: Path, settings: dict[str, Any]) -> tuple[Difference, tuple[str, ...]]:
    """Return the config's gravest difference, and the settings that cause it."""
    try:
        recipe, notes = convert(str(file), DEVICES)
    except InputError:
        return Difference.REFUSED, ("a format that convert does not read",)
    differences = [(difference_of(note, settings), note.setting.partition(".")[0]) for note in notes]
    gravest = max(difference for difference, _ in differences)
    if gravest < Difference.REFUSED:
        with tempfile.NamedTemporaryFile("w", suffix=".yaml", dir=".") as written:
            written.write(recipe)
            written.flush()
            try:
                source = Recipe.load(written.name).model.source
            except InputError:
                return Difference.REFUSED, ("the recipe does not load",)
        if UNREADABLE_WEIGHTS.search(source or ""):
            return Difference.REFUSED, ("weights in GPTQ, AWQ, AQLM or NVFP4",)
    return gravest, tuple(dict.fromkeys(name for difference, name in differences if difference == gravest))


def outcomes(folder: Path) -> list[Outcome]:
    found = []
    with contextlib.chdir(folder.parent):
        for file in sorted(folder.rglob("*.y*ml")):
            settings = yaml.safe_load(file.read_text())
            if not isinstance(settings, dict) or not trains(settings) or media(settings) - {"images"}:
                continue
            difference, causes = (Difference.REFUSED, ("images",)) if media(settings) else judge(file, settings)
            found.append(Outcome(file.relative_to(folder), bool(media(settings)), difference, causes))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--files", action="store_true", help="name the configs under each cause")
    arguments = parser.parse_args()
    columns = {str(folder): outcomes(folder.resolve()) for folder in arguments.folders}
    every = [outcome for column in columns.values() for outcome in column]
    columns |= {"all": every, "text only": [outcome for outcome in every if not outcome.has_images]}
    print("| |", " | ".join(f"{name} ({len(column)})" for name, column in columns.items()), "|")
    for most, label in ROWS.items():
        counts = [(sum(each.difference <= most for each in column), len(column)) for column in columns.values()]
        print(f"| {label} |", " | ".join(f"{count} ({count / max(total, 1):.1%})" for count, total in counts), "|")
    for difference, heading in (
        (Difference.REFUSED, "Refused"),
        (Difference.OTHER, "Loads, but differs in other ways"),
    ):
        by_cause = defaultdict(list)
        for outcome in every:
            if outcome.difference == difference:
                by_cause[", ".join(outcome.causes)].append(str(outcome.file))
        print(f"\n{heading}:")
        for cause, files in sorted(by_cause.items(), key=lambda item: -len(item[1])):
            print(f"{len(files):4} {cause}{': ' + ' '.join(files) if arguments.files else ''}")


if __name__ == "__main__":
    main()
