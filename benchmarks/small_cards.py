"""The four-bit recipes, each traced for the card that it is meant for.

python -m benchmarks.small_cards [RECIPE...]
"""

import sys

from benchmarks.gpu_rehearsal.recipes import gpu_recipes
from packtrain.layout.gpus import named_gpu
from packtrain.layout.speed_model import Hardware
from packtrain.model.trained import trained_config
from packtrain.tools.plan.command import trace_recipe

_QWEN = {"model.quantize": "nf4", "lora.targets": ["q_proj", "k_proj", "v_proj", "o_proj"], "data.seq_len": 2048}
_QWEN |= {"parallel": {}, "memory.recompute": "full", "batch": {"global_size": 16, "micro_size": 1}}
CASES = {
    "llama3-8b-qlora": ("RTX 3090 12GB", {}),
    "llama3.1-70b-qlora": ("A6000", {}),
    "llama3.1-70b-qlora-pp4": ("RTX 4090", {}),
    "qwen3-30b-a3b-lora": ("RTX 4090", _QWEN),
}


def main():
    print("| recipe | the card's GiB | traced peak | estimate | fits |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or CASES:
        card, overrides = CASES[name]
        recipe, on = gpu_recipes()[name].override(overrides), Hardware.of_gpus(named_gpu(card), 1, 4, "auto", None)
        trace = trace_recipe(recipe, trained_config(recipe), on)
        sizes = (f"{each / 2**30:.1f}" for each in (on.memory, trace["peak_bytes"], trace["estimated_bytes"]))
        print("|", " | ".join([name, *sizes, str(trace["fits"]), *trace["problems"]]), "|", flush=True)


if __name__ == "__main__":
    main()
