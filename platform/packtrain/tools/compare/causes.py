"""In plain words, what makes one run slower for each device than another."""

from __future__ import annotations

from collections.abc import Iterator

from packtrain.tools.compare.measured import Measured

_CLEAR = 1.15  # two measured rates that differ by less may be one machine at two moments
_WORTH_SAYING = 0.15  # of the gap
# By timer: its name in a sentence, and the recipe keys that can lengthen it.
_TIMERS = {
    "compute": (
        "the forward and backward passes",
        ("train.precision", "train.compile", "memory.recompute", "batch.micro_size", "parallel.tensor",
         "parallel.zero", "memory.offload_activations"),
    ),
    "communication": (
        "waiting for other ranks",
        ("parallel.tensor", "parallel.pipeline", "parallel.data", "parallel.zero", "parallel.sequence",
         "parallel.expert", "parallel.context", "batch.global_size"),
    ),
    "optimizer": ("the optimiser's step", ("memory.offload", "parallel.zero", "parallel.data", "batch.global_size")),
    "saving": ("saving", ("checkpoint.every", "checkpoint.snapshot_budget")),
    "data": ("waiting for data", ("data.cache",)),
}  # fmt: skip
# What a higher value of each costs.
_COSTS = {
    "parallel.tensor": "tensor parallelism exchanges activations four times a layer, and makes each product smaller",
    "parallel.pipeline": "a pipeline's stages stand idle while it fills and empties",
    "parallel.expert": "tokens travel to their experts and back in every sparse layer, and wait for the busiest rank",
    "parallel.context": "context parallelism exchanges keys and values in every layer",
    "parallel.zero": "ZeRO-2 and 3 exchange gradients, and ZeRO-3 weights too, for every micro-batch",
}


def causes(slow: Measured, fast: Measured) -> list[str]:
    found = [*_work(slow, fast), *_machines(slow, fast), *_layouts(slow, fast), *_timers(slow, fast)]
    if slow.from_log or fast.from_log:
        found += _unseen(slow, fast, bool(found))
    return found or ["Nothing in their recipes, machines or timers accounts for the gap; run both again."]


def _differ(slow: Measured, fast: Measured, key: str) -> bool:
    return key in slow.settings and key in fast.settings and slow.settings[key] != fast.settings[key]


def _against(slow: Measured, fast: Measured, key: str) -> str:
    return f"{key} {slow.settings[key]} against {fast.settings[key]}"


def _work(slow: Measured, fast: Measured) -> Iterator[str]:
    if slow.flops_per_token and fast.flops_per_token and (ratio := slow.flops_per_token / fast.flops_per_token) > 1.03:
        yield f"{slow.name} does {ratio:.2f}x the arithmetic for each token: a larger model or longer documents."
    filled = [each.seq_len / each.settings.get("data.seq_len", each.seq_len) for each in (slow, fast)]
    if filled[0] < filled[1] - 0.05:
        yield f"{1 - filled[0]:.0%} of {slow.name}'s samples is padding, against {max(1 - filled[1], 0):.0%}."


def _machines(slow: Measured, fast: Measured) -> Iterator[str]:
    ours = slow.environment
    theirs = fast.environment
    if not (ours and theirs):
        return

    def unlike(key: str) -> bool:
        return key in ours and key in theirs and ours[key] != theirs[key]

    on_cpu = ours.get("device") == "cpu"
    reasons = []
    if on_cpu and unlike("cpu_capability"):
        held = f", although its CPU has {ours['cpu_has']}" if ours.get("cpu_has") == theirs["cpu_capability"] else ""
        reasons.append(
            f"its torch uses {ours['cpu_capability']} vector instructions against {theirs['cpu_capability']}{held}"
        )
    if limits := [
        f"{key[7:]}={ours[key]}" for key in ours if key.startswith("limits.") and ours[key] != theirs.get(key)
    ]:
        reasons.append(f"it is held back by {', '.join(limits)}")
    if on_cpu and unlike("threads") and ours["threads"] < theirs["threads"]:
        by = " by OMP_NUM_THREADS" if ours.get("stated_threads") else ""
        threads = "1 thread" if ours["threads"] == 1 else f"{ours['threads']} threads"
        reasons.append(f"its ranks are held{by} to {threads} each against {theirs['threads']}")
    if on_cpu and all("ranks" in each for each in (ours, theirs)):
        crowding = [each["ranks"] * each["threads"] / each["cores"] for each in (ours, theirs)]
        if crowding[0] > max(crowding[1], 1):
            reasons.append(f"its {ours['ranks'] * ours['threads']} threads share {ours['cores']} cores")
    labels = {"device": "device", "gpu": "GPU", "packages.torch": "torch", "cuda": "CUDA"}
    for key, label in (labels | ({"cpu": "CPU", "blas": "BLAS"} if on_cpu else {})).items():
        if unlike(key):
            reasons.append(f"its {label} is {ours[key]} against {theirs[key]}")
    ratio = (fast.matmul_flops or 0) / slow.matmul_flops if slow.matmul_flops else 0
    measured = f"each of its ranks multiplies matrices {ratio:.2f}x slower"
    if reasons:
        evidence = f" As measured, {measured}." if ratio > _CLEAR else ""
        yield f"{slow.name} ran on weaker terms: {'; '.join(reasons)}.{evidence}"
    elif ratio > _CLEAR and not any(_differ(slow, fast, key) for key in slow.settings if key.startswith(_SHAPING)):
        yield (
            f"The same work on the same kind of machine, yet in {slow.name} {measured}: its devices were busy with "
            "something else, or throttled. `packtrain doctor` measures the nodes."
        )


_SHAPING = ("model.", "parallel.tensor", "batch.micro_size", "data.seq_len", "train.precision")  # a product's speed


def _layouts(slow: Measured, fast: Measured) -> Iterator[str]:
    for key, cost in _COSTS.items():
        values = [each.settings.get(key) for each in (slow, fast)]
        if isinstance(values[0], int) and isinstance(values[1], int) and values[0] > max(values[1], 1):
            yield f"{slow.name} has {_against(slow, fast, key)}: {cost}."
    if _differ(slow, fast, "memory.recompute") and slow.settings["memory.recompute"] == "full":
        yield f"{slow.name} recomputes whole layers, which adds a third to their cost."


def _timers(slow: Measured, fast: Measured) -> Iterator[str]:
    if not (slow.timers and fast.timers):
        return
    gap = 1 / slow.rate - 1 / fast.rate  # device seconds for each token
    shares = {
        timer: (slow.timers[timer] / slow.seconds / slow.rate - fast.timers[timer] / fast.seconds / fast.rate) / gap
        for timer in _TIMERS
    }
    for timer in sorted(shares, key=lambda timer: -shares[timer]):
        if shares[timer] > _WORTH_SAYING:
            name, keys = _TIMERS[timer]
            settings = [_against(slow, fast, key) for key in keys if _differ(slow, fast, key)]
            yield (
                f"{min(shares[timer], 1):.0%} of the gap lies in {name}, {slow.timers[timer] / slow.seconds:.0%} of "
                f"{slow.name}'s iteration" + (f" (it has {', '.join(settings)})." if settings else ".")
            )


def _unseen(slow: Measured, fast: Measured, explained: bool) -> Iterator[str]:
    often = (fast.tokens / fast.devices) / (slow.tokens / slow.devices)
    if often > 1.5:
        yield (
            f"{slow.name} exchanges gradients and steps the optimiser {often:.1f}x as often for the same tokens on a "
            "device, which may be part of the gap."
        )
    if not explained:
        yield (
            "These lines show neither the layout nor where the time goes. With Megatron's argument list from the "
            "top of each log, compare also sets the layouts side by side."
        )
