"""The baseline in `benchmarks.startup`: one iteration of Transformers + DeepSpeed on Ray Train."""

import os
import sys
from pathlib import Path

from packtrain import Recipe
from packtrain.cluster.connection import Connection


def loop(settings):
    sys.modules["mlflow"] = None  # as in Packtrain's ranks: DeepSpeed would import it only because it is installed
    import ray.train
    import torch
    from transformers import AutoModelForCausalLM

    from benchmarks.baseline import DeepSpeedBaseline
    from benchmarks.stock_ray_train import append

    model = AutoModelForCausalLM.from_pretrained(settings["model"], dtype=torch.float32)
    baseline, ids = DeepSpeedBaseline(model, settings["optim"], 1), torch.randint(256, (1, settings["seq_len"]))
    baseline.backward({"input_ids": ids, "labels": ids, "use_cache": False}, last=True)
    baseline.step()
    if ray.train.get_context().get_world_rank() == 0:
        append(Path(settings["dir"]) / "metrics.jsonl", iteration=1)


if __name__ == "__main__":
    recipe = Recipe.load(sys.argv[1])
    os.makedirs(recipe.run.dir)
    with Connection() as connection:  # the same private cluster as Packtrain's
        connection.open(2, "cpu")
        import ray.train
        from ray.train.torch import TorchTrainer

        settings = {"model": recipe.model.source, "optim": recipe.optim.model_dump(), "seq_len": recipe.data.seq_len}
        TorchTrainer(
            loop,
            train_loop_config=settings | {"dir": recipe.run.dir},
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig("stock", recipe.run.dir),
        ).fit()
