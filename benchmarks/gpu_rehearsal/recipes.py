"""Trace every shipped GPU recipe for H100s. Prints a row for each, and fails unless all are sound."""

import sys

from packtrain import Recipe
from packtrain.layout.gpus import named_gpu
from packtrain.layout.memory import ESTIMATE_ERROR
from packtrain.layout.speed_model import Hardware
from packtrain.model.trained import trained_config
from packtrain.recipe.paths import shipped_recipes
from packtrain.tools.plan.command import trace_recipe
from packtrain.tools.plan.sizes import at_its_smallest
from packtrain_models.families.presets import PRESETS
from tests.support.combinations.checks import unexpected_waits


def gpu_recipes():
    """By name. A preset stands in for a model of the hub. No preset has a vision tower, so its recipes are left out."""
    recipes = {name: recipe for name in shipped_recipes() if (recipe := Recipe.load(name)).train.device != "cpu"}
    return {
        name: recipe.override({"model.preset": next(filter(name.startswith, PRESETS))})
        if recipe.model.source
        else recipe
        for name, recipe in recipes.items()
        if not recipe.model.reads_images
    }


def on_a_smaller_cluster(recipe):
    """The same axes with at most two ranks along each, and a layer for each stage and one more."""
    recipe = at_its_smallest(recipe, trained_config(recipe), Hardware.of_gpus(named_gpu("H100"), 32, 8, "auto", None))
    parallel = recipe.parallel
    sizes = {
        "tensor": parallel.tensor,
        "pipeline": parallel.pipeline,
        "data": parallel.replicas[1],
        "expert": parallel.expert,
        "context": parallel.context,
    }
    overrides = {f"parallel.{axis}": min(size, 2) for axis, size in sizes.items()}
    return recipe.override(overrides | {"model.config.num_hidden_layers": overrides["parallel.pipeline"] + 1})


def main():
    cluster, is_sound = Hardware.of_gpus(named_gpu("H100"), 32, 8, "auto", None), True
    print("| recipe | layout | traced peak, GiB | estimate, GiB | host waits | problems |")
    for name, recipe in gpu_recipes().items():
        trace = trace_recipe(recipe, trained_config(recipe), cluster)
        smaller = on_a_smaller_cluster(recipe)
        problems = (
            trace["problems"] + trace_recipe(smaller, trained_config(smaller), cluster, every_rank=True)["problems"]
        )
        peak, estimate = trace["peak_bytes"] / 2**30, trace["estimated_bytes"] / 2**30
        checks = {
            "it does not fit": not trace["fits"],
            "the estimate is off": abs(estimate / peak - 1) > ESTIMATE_ERROR,
            "the host waits more than once": unexpected_waits(trace, recipe, cluster.gpu) > 1,
            "products are misaligned": trace["misaligned_share"] > 1e-3,
        }
        problems += [problem for problem, is_found in checks.items() if is_found]
        is_sound &= not problems
        row = (
            name,
            trace["layout"],
            f"{peak:.1f}",
            f"{estimate:.1f}",
            trace["host_waits"],
            "; ".join(problems) or "none",
        )
        print("|", " | ".join(map(str, row)), "|", flush=True)
    sys.exit(0 if is_sound else 1)


if __name__ == "__main__":
    main()
