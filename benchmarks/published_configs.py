"""Whether `plan` finds a layout for LoRA on published models, from a folder of their configs, each named MODEL.json.

python -m benchmarks.published_configs FOLDER
"""

import multiprocessing
import shutil
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from packtrain import InputError, Recipe
from packtrain.model.files import model_config
from packtrain.node.host import allowed_threads
from packtrain.tools.plan.command import plan
from packtrain_models.from_transformers.examination import sources_of_randomness


def outcome(path):
    """Dropout is turned off, as the refusal of it says."""
    torch.set_num_threads(1)
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        shutil.copy(path, Path(folder, "config.json"))
        settings = {"model": {"source": folder}, "data.seq_len": 2048, "batch.global_size": 64, "parallel": {}}
        recipe = Recipe.load("llama3-8b-lora", settings)
        try:
            config = model_config(recipe.model)
            keys = sources_of_randomness(config.written) if config.implementation != "native" else []
            recipe = recipe.override({f"model.config.{key}": 0.0 for key in keys})
            best = plan(recipe, "H200", 8, 8, None)["layouts"][0]
        except InputError as error:
            return False, str(error).replace(folder, "")
    seconds = time.perf_counter() - started
    return True, f"{config.implementation}, {best['layout']}, ZeRO-{best['settings']['parallel.zero']}, {seconds:.0f} s"


def main(folder):
    paths = sorted(Path(folder).glob("*.json"))
    accepted = 0
    with ProcessPoolExecutor(allowed_threads(), multiprocessing.get_context("fork")) as pool:
        for path, (is_accepted, text) in zip(paths, pool.map(outcome, paths), strict=True):
            accepted += is_accepted
            print(f"{path.stem}: {'accepted' if is_accepted else 'REFUSED'}: {text}", flush=True)
    print(f"{accepted} of {len(paths)} accepted")


if __name__ == "__main__":
    main(*sys.argv[1:])
