"""The checks of correctness, and the process that runs any one check. Each stores its figures before it judges them."""

import sys
import traceback

import torch
import torch.nn.functional as F

from benchmarks import gpu_paths
from benchmarks.gpu_check import timings
from benchmarks.gpu_check.bench import SMALL, Bench, relative
from benchmarks.gpu_check.kept_process import kept_process  # noqa: F401  (`main` finds it by its name)
from benchmarks.gpu_check.tensor_sizes import exact_tensor  # noqa: F401
from packtrain.data.order.samples import Samples
from packtrain.layout.devices import why_no_gpu
from packtrain.layout.gpus import find_gpu, named_gpu
from packtrain.layout.ranks import Layout
from packtrain.model.files import model_config
from packtrain.node.messages import Notice
from packtrain.tools.plan.trace.tracing import trace
from packtrain_models.batch_builder import build_batch
from packtrain_models.devices.backend import add_product_, backend_of
from packtrain_models.devices.cuda import attention
from packtrain_models.devices.fast_paths import NEWER_FLASH
from packtrain_models.devices.sizes import DEVICES


def distance(values, reference):
    return ((values.float() - reference).norm() / reference.norm()).item()


def environment(bench):
    """It also brings the libraries into the disk's cache, for the checks that follow."""
    bench.store(**{key: bench.ranks.node[key] for key in ("python", "packages", "cuda", "gpus", "gpu_error")})
    assert bench.device == "cpu" or bench.found["gpus"], "; ".join(why_no_gpu(bench.ranks.node))


def kernels(bench):
    """Attention as each kind of batch takes it, and the product that adds into fp32, against plain fp32."""
    torch.manual_seed(0)
    long = 512 if bench.shrunk else 2048
    batches = {"packed": ((5, 131, 1, 300), None), "window": ((5, 131, 300), 40), "whole": ((long, long), None)}
    capability = torch.cuda.get_device_capability()[0] if bench.device == "cuda" else None
    offered = DEVICES[bench.device].fast_paths(capability, "bf16").difference(NEWER_FLASH)
    errors = {}
    for name, (lengths, window) in batches.items():
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        batch = build_batch(positions, positions, positions).to(torch.device(bench.device))
        *qkv, grad = (torch.randn(sum(lengths), heads, 64, device=bench.device).bfloat16() for heads in (4, 2, 2, 4))
        index = torch.arange(sum(lengths), device=bench.device)
        behind = index[:, None] - index
        seen = (behind >= 0) & (behind <= batch.positions[:, None]) & (behind < (window or 1 << 30))
        wide = [each.float().requires_grad_() for each in qkv]
        expected = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in wide), seen, enable_gqa=True)
        ours = backend_of(grad).attend(*(each.requires_grad_() for each in qkv), batch.segments, window, None, offered)
        results = ours, *torch.autograd.grad(ours, qkv, grad)
        references = expected.transpose(0, 1), *torch.autograd.grad(expected, wide, grad.float().transpose(0, 1))
        errors[f"attention, {name}"] = max(map(distance, results, references))
        bench.store(errors=errors)
        if bench.device == "cuda":
            bench.store(**{name: attention.choose_kernel(offered, 64, lengths, window)})
    a, b = (torch.randn(shape, device=bench.device).bfloat16() for shape in ((509, 256), (256, 131)))
    total = torch.full((509, 131), torch.nan, device=bench.device)
    for number in range(512):  # a sum in bf16 would stop growing halfway
        add_product_(total, a, b, 0.5, overwrite=number == 0)
    errors["product"] = distance(total, 256 * a.float() @ b.float())
    bench.store(errors=errors)
    assert all(error < 1e-2 for error in errors.values()), f"a kernel is over 1e-2 from fp32: {errors}"


def fast_paths(bench):
    """The trials that a rank makes at its start, at published models' shapes. Unlike a run, this fails if one does."""
    models = {"qwen3-30b-a3b": gpu_paths.QWEN3_30B, "gpt-oss-20b": gpu_paths.GPT_OSS_20B}
    models |= {"gemma-2-2b": gpu_paths.GEMMA_2_2B, "qwen3.5-9b": gpu_paths.QWEN3_5_9B}
    models |= {"nemotron-h-8b": gpu_paths.NEMOTRON_H_8B}
    for name, config in {"small": SMALL}.items() if bench.shrunk else models.items():
        recipe = bench.packed_recipe({"config": config})
        others = bench.ranks.train(recipe, entry="benchmarks.gpu_check.bench:report_the_fast_paths").others
        used = [sorted(path.value for path in each) for each in others if isinstance(each, frozenset)]
        bench.store(**{name: {"used": used[0], "refused": [each.text for each in others if isinstance(each, Notice)]}})
    assert not (refused := [text for each in bench.found.values() for text in each["refused"]]), refused


def combinations(bench):
    """Packed documents with LoRA, four bits, frozen first layers and offloading, against plain torch on the CPU."""
    from tests.support import reference
    from tests.support.combinations.plain_run import PlainRun, samples_of_a_file

    sparse = SMALL | {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
    }
    frozen = {"model.freeze": ["model.embed_tokens", "model.layers.0"], "memory.offload_activations": True}
    cases = {
        "lora": (SMALL, {"lora": {"rank": 8, "alpha": 16}, "model.quantize": "nf4"}),
        "frozen and offloaded": (SMALL | {"num_hidden_layers": 3}, frozen | {"memory.offload": True}),
        "lora of rank 1 on experts": (sparse, {"lora": {"rank": 1, "alpha": 2}}),
    }
    for number, (name, (config, settings)) in enumerate(cases.items()):
        folder = reference.make_model(bench.scratch / f"combination-{number}", config)
        result = bench.ranks.train(bench.packed_recipe({"source": folder}).override(settings | {"train.iterations": 3}))
        plain = PlainRun(result.prepared)
        expected = [plain.iterate(samples_of_a_file(result.prepared, n), lr) for n, lr in enumerate(result["lr"], 1)]
        bench.store(
            **{name: {key: relative(result[key], [each[key] for each in expected]) for key in ("loss", "grad_norm")}}
        )
    for name, errors in bench.found.items():
        assert errors["loss"] < 5e-3 and errors["grad_norm"] < 5e-2, f"{name}: {errors}"


def _against_transformers(bench, cases):
    """Eight iterations on packed documents, against Transformers in fp32 on the CPU. A case is a config and a stage."""
    from tests.support import reference

    expected = {}
    for name, (settings, zero) in cases.items():
        folder = reference.make_model(bench.scratch / settings["model_type"], settings)
        recipe = bench.packed_recipe({"source": folder}).override({"parallel.zero": zero})
        result = bench.ranks.train(recipe)
        samples = Samples(result.prepared.data.plan, result.prepared.data.root)
        batches = [samples.train(range(5 * n, 5 * n + 5)) for n in range(8)]
        expected[folder] = expected.get(folder) or reference.train(folder, batches, recipe.optim, result["lr"])
        errors = {
            "loss": relative(result["loss"], expected[folder][0]),
            "grad_norm": relative(result["grad_norm"], expected[folder][1]),
            "warnings": [each.text for each in result.others if isinstance(each, Notice)],
        }
        bench.store(**{name: errors})
    for name, errors in bench.found.items():
        assert errors["loss"] < 5e-3 and errors["grad_norm"] < 5e-2 and not errors["warnings"], f"{name}: {errors}"


def parity(bench):
    _against_transformers(bench, {f"zero{zero}": (SMALL, zero) for zero in (1, 3)})


def families(bench):
    """Native ones with long RoPE and with experts, and Transformers' with recurrent layers, sinks and a cap."""
    factors = {"type": "longrope", "short_factor": [1.0] * 24, "long_factor": [2.0] * 24}
    phi = {"partial_rotary_factor": 0.75, "rope_scaling": factors, "original_max_position_embeddings": 48}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    recurrent = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
    recurrent |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    models = {"phi3": (phi | {"pad_token_id": None}, 1), "qwen3_moe": (experts, 3), "qwen3_5_text": (recurrent, 1)}
    windowed = {"head_dim": 64, "sliding_window": 40, "pad_token_id": None}
    models["gpt_oss"] = windowed | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}, 1
    models["gemma2"] = windowed | {"attn_logit_softcapping": 0.1}, 1
    cases = {name: (SMALL | {"model_type": name} | own, zero) for name, (own, zero) in models.items()}
    _against_transformers(bench, cases)


def long(bench):
    """A sample in tiles with its activations offloaded, against the same one whole. Then a longer one's speed."""
    seq_len = 4200 if bench.shrunk else 49_999
    windowed = SMALL | {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 1000,
        "max_window_layers": 1,
    }
    recipe = bench.recipe({"config": windowed}, [seq_len * 3 // 4, 131, 5000] * 3, seq_len, {"global_size": 1})
    recipe = recipe.override({"train.iterations": 2})
    whole = bench.ranks.train(recipe)
    tiled = bench.ranks.train(
        recipe.override({"memory.offload_activations": True, "run.dir": f"{recipe.run.dir}-tiled"})
    )
    errors = {key: relative(tiled[key], whole[key]) for key in ("loss", "grad_norm")}
    bench.store(errors=errors)
    assert errors["loss"] < 5e-3 and errors["grad_norm"] < 5e-2, f"tiles give another result: {errors}"
    if not bench.shrunk:
        recipe = bench.recipe({"preset": "llama3.2-1b"}, [1 << 18], 1 << 18, {"global_size": 1})
        last = timings.first_records(bench, recipe.override({"memory.offload_activations": True}), 2)[-1]
        bench.store(**{key: last[key] for key in ("tokens_per_s", "mfu", "peak_memory_bytes")})


def learning(bench):
    """Muon with a z-loss and a teacher, against plain torch in fp32 on the CPU."""
    from tests.support import plain_training, reference

    student, teacher = (reference.make_model(bench.scratch / f"model-{seed}", SMALL, seed) for seed in (0, 1))
    objective = {"kind": "distill", "teacher": teacher, "lm_weight": 0.5, "z_loss": 1e-4}
    result = bench.ranks.train(
        bench.packed_recipe({"source": student}).override({"objective": objective, "optim.kind": "muon"})
    )
    expected = list(
        plain_training.plain_records(reference.load(student), result.prepared, result["lr"], reference.load(teacher))
    )
    errors = {key: relative(result[key], [each[key] for each in expected]) for key in ("loss", "grad_norm")}
    bench.store(errors=errors)
    assert errors["loss"] < 5e-3 and errors["grad_norm"] < 5e-2, f"it does not follow plain torch: {errors}"


def loop(bench):
    """A Trainer's steps, scores and weights, against plain torch in fp32 on the CPU."""
    from tests.support import reference, rollouts
    from tests.support.bare_trainer import BareTrainer

    folder = reference.make_model(bench.scratch / "policy", SMALL)
    settings = {"data.sources": [], "objective": {"kind": "policy", "beta": 0.1}, "optim.lr": 1e-5}
    recipe = bench.packed_recipe({"source": folder}).override(settings)
    plain = rollouts.PlainLoop(reference.load(folder), recipe, reference.load(folder))
    errors = {"entropy": 0.0, "grad_norm": 0.0}
    with BareTrainer(bench.ranks, recipe) as trainer:
        for rows in (rollouts.rollouts(seed, 11 - 5 * seed) for seed in range(3)):
            record = trainer.step(rows)
            expected = plain.step(rows, record["lr"])
            errors = {key: max(error, relative([record[key]], [expected[key]])) for key, error in errors.items()}
        errors["scores"] = relative(trainer.score(rows)[0][1:], rollouts.plain_scores(plain.model, rows)[0][1:])
        errors["weights"] = max(distance(each, plain.model.get_parameter(name)) for name, each in trainer.weights())
    bench.store(errors=errors)
    assert errors.pop("grad_norm") < 5e-2 and max(errors.values()) < 5e-3, f"it does not follow plain torch: {errors}"


def resume(bench):
    """A checkpoint is written from a snapshot, which is copied while the next iteration runs."""
    recipe = bench.packed_recipe({"config": SMALL}).override({"checkpoint": {"every": 4, "snapshot_budget": 1}})
    whole = bench.ranks.train(recipe, snapshots=True)
    again = recipe.override({"run.dir": f"{recipe.run.dir}-again"})
    continued = bench.ranks.train(again, whole.checkpoints[4], snapshots=True)
    bench.store(losses=whole["loss"][4:], continued=continued["loss"])
    assert continued["loss"][0] == whole["loss"][4], "the restored weights give another loss"
    # On a GPU, attention's backward pass sums in no fixed order.
    assert relative(continued["loss"], whole["loss"][4:]) < 1e-3, "the continued run takes another path"


def exact(bench):
    """With `train.exact`, a run that is continued from a checkpoint has the bits of one that was not."""
    settings = {"checkpoint.every": 4, "train.exact": True, "train.digest_every": 1, "train.compile": "auto"}
    whole = bench.ranks.train(recipe := bench.packed_recipe({"config": SMALL}).override(settings))
    continued = bench.ranks.train(recipe.override({"run.dir": f"{recipe.run.dir}-again"}), whole.checkpoints[4])
    bench.store(digests=whole["digest"][4:], continued=continued["digest"])
    assert whole.checkpoints[4].state_digest == whole["digest"][3], "the device and the host have two digests"
    for key in ("loss", "grad_norm", "digest"):
        assert continued[key] == whole[key][4:], f"the continued run has another {key}"


def memory(bench):
    """The trace's peak against the allocator's, and the host's real waits for the device."""
    recipe = bench.large_recipe()
    result = bench.ranks.train(recipe, entry="tests.support.measuring:two_iterations")
    (measured,) = (each for each in result.others if isinstance(each, dict))
    bench.store(allocated_bytes=measured["peak_bytes"], host_waits=measured["host_waits"])
    gpu = None if bench.device == "cpu" else find_gpu(bench.ranks.node["gpus"][0]["name"]) or named_gpu("A100")
    traced = trace(recipe, model_config(recipe.model), Layout(1, 1, 1), recipe.batch.micro_size, "bf16", gpu)
    bench.store(traced_bytes=traced["peak_bytes"], estimated_bytes=traced["estimated_bytes"])
    assert relative([traced["peak_bytes"]], [measured["peak_bytes"]]) < 0.05, "the trace is over 5% off"
    assert len(measured["host_waits"]) <= 2, "the host waits for the device more than twice"


def main(name, device, size, scratch):
    bench = Bench(name, device, size == "shrunk", scratch)
    check = getattr(timings, name, None) or globals()[name]
    try:
        check(bench)
    except Exception as error:
        traceback.print_exc()
        bench.store(passed=False, error=f"{type(error).__name__}: {error}"[:1000])
    else:
        bench.store(passed=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
