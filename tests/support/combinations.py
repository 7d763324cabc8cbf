"""Seeded random combinations of every feature that bears on a rank's memory, at real models' widths."""

import random
from dataclasses import replace
from typing import NamedTuple

from packtrain import InputError, Recipe
from packtrain.layout.gpus import Gpu, named_gpu
from packtrain.layout.ranks import Layout, check_layout
from packtrain.model.trained import trained_config
from packtrain.tools.plan.trace import tracing
from packtrain_models.adapters import PROJECTIONS
from packtrain_models.config import ModelConfig

LLAMA_FAMILIES = (
    {},
    {},
    {"model_type": "qwen2"},
    {"model_type": "qwen3", "head_dim": 128},
    {"model_type": "mistral", "sliding_window": 1024},
)
GEMMA_3 = {"model_type": "gemma3_text", "sliding_window": 1024, "sliding_window_pattern": 2}
NEWER_FAMILIES = (
    {"model_type": "phi3", "rope_scaling": None, "partial_rotary_factor": 0.75},
    {"model_type": "olmo3", "sliding_window": 1024},
    {"model_type": "ministral3", "rope_scaling": None},
)
# With Transformers' own layers.
OTHER_FAMILIES = (
    {"model_type": "granite", "logits_scaling": 8.0},
    {"model_type": "gemma2", "sliding_window": 1024},
    {"model_type": "olmoe", "num_experts": 16, "num_experts_per_tok": 4, "intermediate_size": 768},
)
_EXPERTS = {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 768}
SPARSE_FAMILIES = (
    {"model_type": "qwen3_moe", **_EXPERTS, "num_experts": 128, "num_experts_per_tok": 8, "head_dim": 128},
    {"model_type": "qwen2_moe", **_EXPERTS, "shared_expert_intermediate_size": 3072, "mlp_only_layers": [0]},
    {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2},
)
FAMILIES = (*LLAMA_FAMILIES, GEMMA_3, *NEWER_FAMILIES, *OTHER_FAMILIES, *SPARSE_FAMILIES)
LONG_SAMPLES = {"layers": (2, 4), "context": (1, 2, 3, 8), "pipeline": (1, 1, 1, 2), "data": (1, 1, 2, 8)}
EXPERTS = {"layers": (2, 4), "families": SPARSE_FAMILIES}
FOUR_BITS = {"layers": (2, 4), "four_bits": True}
LEARNING = {"layers": (2, 4), "learning": True, "families": (*LLAMA_FAMILIES, GEMMA_3, *SPARSE_FAMILIES)}
FROZEN = (
    ["model.embed_tokens"],
    ["model.embed_tokens", "model.layers.[01]"],
    ["*.mlp"],
    ["*.self_attn", "model.embed_tokens"],
    ["model.layers"],
    ["*.k_proj", "*.up_proj", "*norm"],
)


class Combination(NamedTuple):
    recipe: Recipe
    config: ModelConfig
    layout: Layout
    gpu: Gpu
    deferred: int

    def trace(self, server, **options):
        micro, precision = self.recipe.batch.micro_size, self.recipe.train.precision
        return tracing.trace(*self[:3], micro, precision, self.gpu, server, self.deferred, **options)

    def __str__(self):
        recipe = self.recipe
        parts = [recipe.model.preset, recipe.model.config, self.layout, recipe.parallel, recipe.memory, recipe.batch]
        parts += [
            f"seq_len={recipe.data.seq_len}",
            recipe.lora and recipe.lora.model_dump(exclude_none=True),
            recipe.model.freeze,
        ]
        parts += [
            recipe.objective.kind,
            recipe.optim.kind,
            recipe.moe.balance,
            recipe.train.precision,
            self.gpu.name,
            f"deferred={self.deferred}",
        ]
        parts += [f"exact={recipe.train.exact} compile={recipe.train.compile} new_tokens={len(self.config.new_tokens)}"]
        return ", ".join(str(part) for part in parts if part)


def waits_beside_the_experts(trace):
    """Without those for the sizes of an all-to-all, and those of a GPU that has no grouped product."""
    others = (each for each in trace["waits"] if not each["place"].startswith(("ExpertGroup.", "_AllExperts.")))
    return sum(each["count"] for each in others)


def combination(
    seed,
    layers=(4, 8),
    tensor=(1, 1, 2, 3, 4, 8),
    pipeline=(1, 1, 1, 2, 4),
    data=(1, 2, 3, 8, 64),
    families=FAMILIES,
    context=(),
    four_bits=False,
    learning=False,
):
    """What Packtrain refuses is drawn again. With sizes for `context`, the samples are long.

    `learning` adds Muon, and the objectives with a teacher, a z-loss or a policy.
    """
    draw = random.Random(seed)
    while True:
        try:
            depth = draw.randint(*layers)
            layout = Layout(*map(draw.choice, (tensor, pipeline, data)))
            return _draw(draw, depth, layout, families, context, four_bits, learning)
        except InputError:
            continue


def _draw(draw, layers, layout, families, context, four_bits, learning):
    def sometimes(share):
        return draw.random() < share

    gpu, micro = named_gpu(draw.choice(["H100", "H100", "A100", "B200", "V100"])), draw.choice([1, 1, 2, 4])
    precision = draw.choice(["bf16"] * 5 + ["fp16", "fp32"]) if gpu.capability >= 8 else "fp16"
    settings = {
        "model.preset": draw.choice(["llama2-7b", "llama2-70b", "llama3.1-8b", "llama3.2-1b", "smollm2-135m"]),
        "model.config": draw.choice(families) | {"num_hidden_layers": layers},
        "model.freeze": draw.choice(FROZEN) if sometimes(0.25) else [],
        "objective": "dpo" if sometimes(0.25) else "lm",
        "data.seq_len": draw.choice([512, 2048, 4096, 8192, 32768]),
        "batch": {
            "global_size": layout.data * micro * draw.randint(1, 6) + draw.choice([0, 0, 1]),
            "micro_size": micro,
        },
        "parallel": {
            "tensor": layout.tensor,
            "pipeline": layout.pipeline,
            "data": layout.data,
            "zero": draw.randint(0, 3 if layout.pipeline == 1 else 1),
            "sequence": sometimes(0.5),
        },
        "memory": {"recompute": draw.choice(["none", "selective", "full"]), "offload": sometimes(0.2)},
        "train.precision": precision,
        "train.exact": sometimes(0.2),
        "train.compile": False if sometimes(0.15) else "auto",
    }
    if sometimes(0.35):
        targets = draw.sample(PROJECTIONS, draw.randint(1, 3)) if sometimes(0.5) else []
        settings["lora"] = {"rank": draw.choice([8, 16, 64]), "targets": targets}
    if "num_experts_per_tok" in settings["model.config"]:
        layout = replace(layout, expert=draw.choice([size for size in (1, 2, 3, 8) if layout.data % size == 0]))
        settings["parallel"]["expert"] = layout.expert
        settings["moe.balance"] = draw.choice(["none", "sample", "global", "bias"])
    if four_bits:
        settings["model.quantize"] = "nf4"
        targets = ["all", *(each for each in ("lm_head", "embed_tokens") if sometimes(0.3))]
        settings.setdefault("lora", {"targets": targets, "modules_to_save": ["lm_head"] * sometimes(0.2)})
        settings["data.seq_len"] = min(settings["data.seq_len"], 4096)
    if learning:
        settings["optim.kind"] = draw.choice(["muon", "muon", "adamw"])
        teacher = {"kind": "distill", "teacher": "traced/teacher", "top_k": draw.choice([16, 64, 256])}
        settings["objective"] = draw.choice([{"z_loss": 1e-4}, teacher, {"kind": "policy", "beta": 0.04}])
    if context:
        layout = replace(layout, context=draw.choice(context))
        settings["parallel"]["context"] = layout.context
        has_flash = gpu.capability >= 8 and precision != "fp32"  # without it, a trace's time grows with the square
        settings["data.seq_len"] = layout.context * draw.choice([4096, 16384, 40000, 65536]) if has_flash else 8192
        settings["memory"]["offload_activations"] = sometimes(0.5)
        settings["batch"] = {"global_size": layout.data * draw.randint(1, 2), "micro_size": 1}
    recipe = Recipe.load("llama2-13b", settings)
    size = trained_config(recipe).vocab_size
    config = trained_config(recipe, (size, size + 1) if sometimes(0.3) else ())
    check_layout(recipe.parallel, config)
    deferred = draw.randint(0, layout.pipeline) if layout.pipeline > 1 and not recipe.lora else 0
    return Combination(recipe, config, layout, gpu, deferred)
