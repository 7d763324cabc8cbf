"""The check that exact mode's bits do not depend on the tensor size. It needs one device, on which ranks take turns."""

import torch

from benchmarks.gpu_check.bench import SMALL
from packtrain.node.messages import Done
from packtrain.trainer.kernel_trials import DTYPES, choose_deterministic_kernels, tried_fast_paths
from packtrain_models.batch_builder import build_batch
from packtrain_models.devices.backend import backend_of
from packtrain_models.layers.execution import Execution
from tests.support.ranks_in_turn import differences

_EIGHT_HEADS = SMALL | {"hidden_size": 512, "num_attention_heads": 8}
_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 128}


def compare_the_sizes(link, launch, spec):
    """A rank that sets itself up as an exact run's does, and sends what differs at each tensor size."""
    run = launch.plan.run
    choose_deterministic_kernels(run)
    fast_paths = tried_fast_paths(launch.plan, spec, link)
    device = torch.device(spec.device_of(run))
    backend_of(device).use(fast_paths)
    length = run.recipe.data.seq_len
    positions = torch.cat([torch.arange(size) for size in (length // 2, 1, length // 2 - 4)])[None]
    tokens = torch.randint(run.config.vocab_size, (2, *positions.shape), generator=torch.Generator().manual_seed(0))
    batch = build_batch(*tokens, positions, multiple=launch.plan.token_multiple).to(device)
    execution = Execution(dtype=DTYPES[run.precision], fast_paths=fast_paths)
    link.send(differences(run.config, execution, batch, launch.plan.leaves))
    link.send(Done(0))


def exact_tensor(bench):
    """A micro-batch's loss and every gradient have the same bits at the tensor sizes 1, 2, 4 and 8."""
    models = {
        "uneven and tied": {"config": _EIGHT_HEADS},
        "norms over all heads": {"config": _EIGHT_HEADS | {"model_type": "olmo2", "pad_token_id": None}},
        "experts": {"config": _EIGHT_HEADS | _EXPERTS},
    }
    if not bench.shrunk:
        models["llama3.1-8b's widths"] = {
            "preset": "llama3.1-8b",
            "config": {"num_hidden_layers": 1, "vocab_size": 32003},
        }
    settings = {"train.exact": True, "train.exact_tensor": 8, "train.compile": "auto"}
    for name, model in models.items():
        recipe = bench.packed_recipe(model).override(settings | ({} if bench.shrunk else {"data.seq_len": 2048}))
        others = bench.ranks.train(recipe, entry=f"{__name__}:compare_the_sizes").others
        bench.store(**{name: next(each for each in others if isinstance(each, dict))})
    wrong = {(name, size): names for name, by_size in bench.found.items() for size, names in by_size.items() if names}
    assert not wrong, f"these differ from one rank's: {wrong}"
