"""Sweep a recipe's learning rate with Ray Tune, and stop the poor trials early.

    python tune_lr.py RECIPE [KEY=VALUE...] --rates 1e-4 3e-4 1e-3 3e-3

Run it on the head of a cluster. The recipe needs data.validation. Each trial is a run of its own, below run.dir.
"""

import argparse
import queue
from concurrent.futures import ThreadPoolExecutor

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

import packtrain


class Trial(tune.Trainable):
    """A step lasts until the next validation. Tune would kill a plain function, but it waits for `cleanup`."""

    def setup(self, config, recipe):
        recipe = recipe.override({"optim.lr": config["lr"], "run.dir": f"{recipe.run.dir}/lr-{config['lr']}"})
        self.results, self.is_stopping = queue.SimpleQueue(), False
        self.run_dir = recipe.run.dir
        self.training = ThreadPoolExecutor(1).submit(packtrain.train, recipe, [self.on_record])
        self.training.add_done_callback(lambda _: self.results.put(None))

    def on_record(self, record):
        if self.is_stopping:
            raise packtrain.StopRun  # the run writes a checkpoint and frees its devices
        if "validation_loss" in record:
            self.results.put(record)

    def step(self):
        ended = (record := self.results.get()) is None
        if ended:  # this raises the run's error, if it had one. Its last iteration has a validation.
            run = self.training.result()
            record = next(run.stream(run.status()["iteration"]))
        loss = float("inf") if record["validation_loss"] is None else record["validation_loss"]
        return {"validation_loss": loss, "iteration": record["iteration"], "run_dir": self.run_dir, "done": ended}

    def cleanup(self):
        self.is_stopping = True
        self.training.exception()  # waits


def sweep(recipe, rates, results_folder=None):
    # A trial has a fixed size, and no more start than fit side by side. So none can take another's devices, and none
    # waits while it holds some.
    parallel, have = recipe.parallel, ray.cluster_resources()
    devices = parallel.device_range[0]
    size = {"parallel.devices": devices} if parallel.devices else {"parallel.data": parallel.replicas[0]}
    recipe = recipe.override(size)
    unit = "GPU" if recipe.train.device == "cuda" or (recipe.train.device == "auto" and "GPU" in have) else "CPU"
    groups = sum(node["Resources"].get(unit, 0) // parallel.tensor for node in ray.nodes() if node["Alive"])
    side_by_side = max(int(groups * parallel.tensor // devices), 1)
    # The trial itself is only a driver. It takes no CPU from the ranks, and stays on the head, which is no spot node.
    trial = tune.with_resources(tune.with_parameters(Trial, recipe=recipe), {"cpu": 0, "node:__internal_head__": 0.001})
    halving = ASHAScheduler("iteration", grace_period=recipe.train.validate_every, max_t=10**9, reduction_factor=2)
    no_checkpoints = tune.CheckpointConfig(checkpoint_at_end=False)  # the runs have their own
    return tune.Tuner(
        trial,
        param_space={"lr": tune.grid_search(rates)},
        tune_config=tune.TuneConfig("min", "validation_loss", scheduler=halving, max_concurrent_trials=side_by_side),
        run_config=tune.RunConfig(storage_path=results_folder, checkpoint_config=no_checkpoints),
    ).fit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--rates", nargs="+", type=float, required=True)
    parser.add_argument("--results", help="a folder for Tune's own files, by default ~/ray_results")
    options = parser.parse_args()
    loaded = packtrain.Recipe.load(options.recipe, options.overrides)
    if not loaded.data.validation:
        parser.error("trials are compared by their validation loss; add data.validation=0.01")
    ray.init("auto")
    best = sweep(loaded, options.rates, options.results).get_best_result()
    print(f"best: optim.lr={best.config['lr']}, validation loss {best.metrics['validation_loss']:.4f}")
    print(f"its run: {best.metrics['run_dir']}")
