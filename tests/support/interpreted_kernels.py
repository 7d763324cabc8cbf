"""Run the GPU's Triton kernels in Triton's interpreter, on the CPU, and compare their values with plain torch.

    TRITON_INTERPRET=1 python -m tests.support.interpreted_kernels [grouped] [autotuning] [recurrent]

Triton reads that variable when it is imported, so this needs a process of its own. The interpreter has no bf16. The
recurrent kernels need flash-linear-attention, which `make gpu-rehearsal` installs.
"""

import itertools
import sys
import time
from unittest import mock

import torch
import triton
import triton.language as tl

from packtrain_models import trials
from packtrain_models.devices.cuda import experts
from packtrain_models.devices.cuda.autotuning import choose_without_timing
from packtrain_models.devices.fast_paths import PLAIN, FastPath
from packtrain_models.devices.grouped import TokenCopies, TokenRows

TRITON = frozenset({FastPath.TRITON_GROUPED})
CPU = torch.device("cpu")


def distance(ours, expected):
    return ((ours.double() - expected).norm() / expected.norm()).item()


def grouped_errors(fast_paths, counts, outputs, inputs, dtype):
    """Return the relative error of each kind of grouped product, against one product for each expert in fp64."""
    tokens = torch.randint(53, (sum(counts),))
    shapes = (53, inputs), (sum(counts), outputs), (len(counts), outputs, inputs)
    x, grad, matrices = (torch.randn(each).to(dtype) for each in shapes)
    (span,) = experts.expert_rows(
        TokenCopies.of(tokens, torch.ones(53).long()), torch.tensor(counts).cumsum(0).int(), fast_paths
    )
    each = list(zip(x[tokens].double().split(counts), grad.double().split(counts), matrices.double(), strict=True))
    totals, transposed = torch.full(matrices.shape, torch.nan), torch.ones(matrices.mT.shape)
    span.add_outer_(totals, grad, TokenRows(x, tokens), 0.5, overwrite=True)
    span.add_outer_(totals, grad, x[tokens], 2.0, overwrite=False)
    span.add_outer_(transposed, TokenRows(x, tokens), grad, 1.0, overwrite=False)
    gradients = torch.stack([grads.T @ rows for rows, grads, _ in each])
    return [
        distance(span.multiply(TokenRows(x, tokens), matrices.mT), torch.cat([rows @ own.T for rows, _, own in each])),
        distance(span.multiply(grad, matrices), torch.cat([grads @ own for _, grads, own in each])),
        distance(totals, 2.5 * gradients),
        distance(transposed, 1 + gradients.mT),
    ]


def grouped():
    """With idle experts, counts around a tile's size, prime widths, and LoRA's rank of 1."""
    worst = {}
    cases = [((131, 0, 1, 128, 0), 131, 37), ((0, 0, 257), 1, 67), ((5,), 67, 1), ((1, 2, 3, 4, 5, 6, 7, 8), 16, 139)]
    for case, (dtype, tolerance) in itertools.product(cases, ((torch.float32, 1e-6), (torch.float16, 5e-4))):
        errors = grouped_errors(TRITON, *case, dtype)
        assert all(error < tolerance for error in errors), (case, dtype, errors)
        worst[dtype] = max(worst.get(dtype, 0), *errors)
    return worst


@triton.autotune([triton.Config({"CHOICE": number}) for number in (1, 2, 3)], key=["size"], cache_results=True)
@triton.jit
def _writes_its_choice(out, size, CHOICE: tl.constexpr):
    tl.store(out, CHOICE)


def autotuning():
    """The first configuration lacks resources and the second is the slowest, so only an untimed choice takes that."""
    run = _writes_its_choice.fn.run

    def uneven(*arguments, CHOICE, **options):
        if CHOICE == 1:
            raise triton.runtime.errors.OutOfResources(2, 1, "shared memory")
        time.sleep(0.05 * (CHOICE == 2))
        return run(*arguments, CHOICE=CHOICE, **options)

    choose_without_timing()
    with mock.patch.object(_writes_its_choice.fn, "run", uneven):
        _writes_its_choice[(1,)](out := torch.zeros(1, dtype=torch.int32), 1)
    assert out.item() == 2, out
    return out.item()


def _range_of_tensors(*bounds):
    """A compiled kernel's loop variable is a tensor, whose methods the library calls. The interpreter's is an int."""
    is_in_a_kernel = any(isinstance(each, tl.tensor) for each in bounds)
    return (tl.full((), each, tl.int32) for each in range(*bounds)) if is_in_a_kernel else range(*bounds)


def recurrent():
    """Whole layers on packed documents, through flash-linear-attention's kernels and through Transformers' code."""
    from packtrain_models.from_transformers import recurrence
    from packtrain_models.from_transformers.examination import examined
    from packtrain_models.registry import read_config
    from tests.support.other_models import SMALL

    choose_without_timing()
    recurrence.fla()
    for module in (module for name, module in list(sys.modules.items()) if name.startswith("fla.")):
        module.range = _range_of_tensors
    delta_rule = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    configs = SMALL["qwen3_5_text"] | delta_rule, SMALL["nemotron_h"] | {"mamba_head_dim": 16, "ssm_state_size": 16}
    worst = {}
    for config in (examined(read_config(each)) for each in configs):
        (workload,) = trials.workloads(config)[FastPath.FLA]
        results = []
        for fast_paths in (frozenset({FastPath.FLA}), PLAIN):
            torch.manual_seed(0)
            results.append(workload(trials.TrialConditions(CPU, torch.float32, torch.float32, fast_paths)))
        worst[config.model_type] = max(map(distance, *results))
    assert max(worst.values()) < 1e-4, worst
    return worst


if __name__ == "__main__":
    torch.manual_seed(0)
    for name in sys.argv[1:]:
        print(f"{name}: {globals()[name]()}", flush=True)
