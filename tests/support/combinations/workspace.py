"""The folder that the generated recipes name their models and data in. Each file is made when it is first needed."""

import importlib
import json
import random
from pathlib import Path

import peft
import torch

from packtrain.model.trained import trained_config
from packtrain.recipe.recipe import Recipe
from packtrain_models.adapters import projections, weight_name
from tests.support import reference
from tests.support.combinations.families import FAMILIES
from tests.support.forests import forest_of_rollouts, random_forest
from tests.support.rollouts import rollouts
from tests.support.tiny_models import MODELS

WORDS = ("pack", "train", "rank", "group", "replica", "layout", "sample", "recipe")
SEQ_LEN = 61
# A family with fewer layers gets three, so that it fills three pipeline stages.
_THREE_LAYERS = {"olmo3": {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}}
# The teachers' distributions are far from flat, so that their likeliest tokens do not tie.
_TEACHERS = {
    name: MODELS[family] | {"initializer_range": 0.3, "vocab_size": 271, "num_hidden_layers": 3}
    for name, family in (("teacher", "qwen2"), ("sparse-teacher", "mixtral"))
}


def tiny_config(family):
    deeper = {"num_hidden_layers": 3, **_THREE_LAYERS.get(family, {})} if FAMILIES[family].is_native else {}
    return MODELS[family] | deeper


def _records(name):
    draw = random.Random(0)

    def words(*counts):
        return " ".join(draw.choices(WORDS, k=draw.choice(counts)))

    if name.endswith("rollouts"):
        rows = (rollouts if name == "rollouts" else forest_of_rollouts)(0, 41, longest=29)
        return [row | {"reference_logprobs": [draw.gauss(-5.6, 0.3) for _ in row["input_ids"]]} for row in rows]
    texts = ["".join(each) for each in random_forest(0, 41, 29, "abcdefg")]

    def turns(number):
        said = [texts[number][:3], *(text for _ in range(1 + number % 3) for text in (f"{number}|{number % 7}", "?"))]
        return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said[:-1])]

    make = {
        "documents": lambda number: {"text": f"{number} {words(1, 1, 2, 4, 7)}"},
        "conversations": lambda number: {"prompt": words(1), "completion": f"{number}{words(0, 1)}"},
        "pairs": lambda number: {"prompt": words(1), "chosen": str(7**number % 1009), "rejected": words(1)},
        "labelled": lambda number: {"prompt": words(1), "completion": str(7**number % 1009), "label": number % 3 > 0},
        "forest-of-labelled": lambda number: {"prompt": texts[number], "completion": words(1), "label": number % 3 > 0},
        "forest-of-documents": lambda number: {"text": texts[number]},
        "forest-of-conversations": lambda number: {"messages": turns(number)},
        "forest-of-pairs": lambda number: {"prompt": texts[number], "chosen": str(number), "rejected": words(1)},
    }[name]
    return [make(number) for number in range(41)]


class Workspace:
    def __init__(self, folder):
        self.folder = Path(folder)

    def model(self, name):
        """Return the folder of a family's tiny model, or of the teacher."""
        path = self.folder / "models" / name
        if not path.exists():
            if name in FAMILIES and FAMILIES[name].code:
                importlib.import_module(FAMILIES[name].code)
            reference.make_model(path, _TEACHERS.get(name) or tiny_config(name))
        return path

    def adapter(self, family):
        """Return the folder of a PEFT adapter for the family's tiny model, whose ranks and scales vary by module."""
        path = self.folder / "adapters" / family
        if not path.exists():
            base = self.table(model={"source": f"models/{family}", "code": FAMILIES[family].code})
            modules = [each for each in projections(base) if weight_name(base, each) != each]
            settings = peft.LoraConfig(
                r=3,
                lora_alpha=6,
                target_modules=modules,
                rank_pattern={**dict.fromkeys(modules[1::3], 5), modules[-1]: 1},
                alpha_pattern=dict.fromkeys(modules[::4], 2),
            )
            with torch.random.fork_rng():
                torch.manual_seed(0)
                model = peft.get_peft_model(reference.load(self.model(family)), settings)
                for name, parameter in model.named_parameters():
                    if "lora_B" in name:
                        torch.nn.init.normal_(parameter, std=0.02)
            model.save_pretrained(path)
        return path

    def data(self, name):
        path = self.folder / f"{name}.jsonl"
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(json.dumps(each) + "\n" for each in _records(name)))
        return path

    def records(self, name):
        return [json.loads(line) for line in self.data(name).read_text().splitlines()]

    def resolved(self, value):
        """Replace each `models/NAME`, `adapters/NAME` and `NAME.jsonl` in a recipe's mapping with its path here."""
        if isinstance(value, dict):
            return {key: self.resolved(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.resolved(each) for each in value]
        if isinstance(value, str) and value.startswith("models/"):
            return str(self.model(value.removeprefix("models/")))
        if isinstance(value, str) and value.startswith("adapters/"):
            return str(self.adapter(value.removeprefix("adapters/")))
        if isinstance(value, str) and value.endswith(".jsonl"):
            return str(self.data(value.removesuffix(".jsonl")))
        return value

    def table(self, **sections):
        """Return the config, with its parameter table, of a recipe that has only these sections."""
        return trained_config(Recipe(**self.resolved(sections), data={"seq_len": SEQ_LEN}))
