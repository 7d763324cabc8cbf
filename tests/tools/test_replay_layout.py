"""`verify RUN@N` replays an exact run on the fewest devices that hold it."""

from packtrain import Recipe
from packtrain.layout.memory import rank_memory, surely_needed
from packtrain.layout.ranks import Layout
from packtrain.model.trained import trained_config
from packtrain.tools.replay_layout import on_the_fewest_devices, with_fewest_replicas

H100 = {"name": "NVIDIA H100 80GB HBM3", "memory": 79 << 30, "capability": [9, 0]}
ENVIRONMENT = {"device": "cuda", "nodes": {"a": {"gpus": [H100] * 8, "memory_bytes": 2 << 40}}}
CONDITIONS = {"train.exact_tensor": 2, "train.precision": "bf16", "micro_sizes": {"1": 1}}


def large_run(preset):
    return Recipe(
        model={"preset": preset},
        data={"sources": ["text.jsonl"], "seq_len": 4096},
        batch={"global_size": 256, "micro_size": 1},
        parallel={"tensor": 2, "pipeline": 4, "data": 16},
        train={"iterations": 99, "exact": True},
        phases=[{"start": 50, "set": {"parallel.pipeline": 2, "optim.lr": 1e-5}}],
    )


def replayed(recipe, iterations):
    return recipe.override(on_the_fewest_devices(recipe, iterations, CONDITIONS, ENVIRONMENT))


def test_a_model_that_fits_one_gpu_is_replayed_on_one_in_every_phase():
    recipe = replayed(large_run("smollm2-135m"), range(61, 71))
    assert [recipe.at(start).parallel.device_range for start in (1, 50)] == [(1, 1), (1, 1)]
    assert (recipe.train.exact_tensor, recipe.at(50).optim.lr) == (2, 1e-5)


def test_a_larger_model_gets_few_gpus_that_hold_it_and_keep_its_bits():
    recipe = replayed(large_run("llama3.1-8b"), range(11, 21))
    layout = Layout.of(recipe.parallel, recipe.parallel.replicas[0])
    needed = rank_memory(recipe, trained_config(recipe), layout, 1, "cuda", 2, capability=9).total
    # Its 8 billion parameters take 26 bytes each, which is more than two cards have.
    assert 3 <= layout.world_size <= 4 and surely_needed(needed, "cuda") <= H100["memory"]
    assert (2 % layout.tensor, layout.context, recipe.memory.offload) == (0, 1, False)


def test_a_stretch_with_two_layouts_keeps_them_with_the_fewest_replicas():
    recipe = large_run("smollm2-135m")
    assert on_the_fewest_devices(recipe, range(41, 61), CONDITIONS, ENVIRONMENT) is None
    fewest = recipe.override(with_fewest_replicas(recipe))
    assert [fewest.at(start).parallel.device_range for start in (1, 50)] == [(8, 8), (4, 4)]
