"""The results of `compare`, `plan` and `doctor` as plain text."""

from __future__ import annotations

import itertools
import shlex
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from packtrain.layout.teacher import TOO_LARGE_ADVICE
from packtrain.text.printable import printable

_GIB = 2**30


def _table(rows: Sequence[Sequence[object]], left: int = 1) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(f"{cell:{'<' if n < left else '>'}{widths[n]}}" for n, cell in enumerate(row)).rstrip()
        for row in cells
    ]


def run_list(runs: Sequence[dict[str, Any]]) -> str:
    rows = [
        [
            "run",
            "state",
            "iteration",
            "loss",
            "best validation",
            "best checkpoint",
            "tokens/s",
            "time left",
            "age",
            "parent",
        ]
    ]
    for run in runs:
        forms = (("loss", ".4f"), ("best_loss", ".4f"), ("best_checkpoint", "d"), ("tokens_per_s", ",.0f"))
        figures = ["-" if run[key] is None else format(run[key], form) for key, form in forms]
        spans = run["seconds_left"], run["started"] and max(time.time() - run["started"], 0)
        times = ["-" if each is None else _duration(each) for each in spans]
        progress = f"{run['iteration'] or 0}/{run['iterations'] or '?'}"
        rows.append([run["name"], run["state"], progress, *figures, *times, run["parent"] or "-"])
    return "\n".join(_table(rows, left=2)) if runs else "there are no runs here"


def comparison(result: dict[str, Any]) -> str:
    runs = result["runs"]
    figures = {
        "devices": ("devices", ","),
        "global batch": ("global_batch_size", ","),
        "tokens a sample": ("tokens_per_sample", ","),
        "iteration, s": ("iteration_s", ".4g"),
        "tokens/s": ("tokens_per_s", ",.0f"),
        "tokens/s for each device": ("tokens_per_s_per_device", ",.0f"),
        "  against the first": ("relative", ".2f"),
        f"seconds for {result['same_tokens']:,} tokens": ("seconds_for_same_tokens", ".4g"),
        "TFLOP/s for each device": ("tflops_per_device", ".3g"),
        "MFU": ("mfu", ".1%"),
        "iterations used": ("iterations_used", ","),
        "  dropped as warm-up": ("iterations_dropped", ","),
    }
    rows = [["", *(run["name"] for run in runs)]]
    for label, (key, form) in figures.items():
        if any(run[key] is not None for run in runs):
            rows.append([label, *("?" if run[key] is None else format(run[key], form) for run in runs)])
    for kind, differences in result["differences"].items():
        if differences:
            rows += [[""] * len(rows[0]), [f"differences in the {kind}", *[""] * len(runs)]]
        for key, values in differences.items():
            texts = ["-" if value is None else str(value) for value in values]
            rows.append([f"  {key}", *(text if len(text) <= 40 else f"...{text[-37:]}" for text in texts)])
    notes = [*result["explanation"], *(f"warning: {line}" for line in result["warnings"])]
    for each in result["partings"]:
        both = " and ".join(each["runs"])
        at = f"iteration {each['iteration']:,}"
        notes.append(
            f"{both} part at {at}, in `{each['field']}`."
            if each["field"]
            else f"{both} have the same bits through {at}."
        )
    return "\n".join([*_table(rows), "", *map(printable, notes)])


def replayed(result: dict[str, Any]) -> str:
    lines = [f"warning: the bits depend on what has changed: {printable(each)}" for each in result["changes"]]
    how = f"within {result['tolerance']:g}" if result["tolerance"] else "to the bit"
    if result["parts_at"]:
        lines.append(f"FAILED: the loss of iteration {result['parts_at']} does not come out again {how}")
    else:
        lines.append(f"the losses of iterations {result['first']} to {result['last']} come out again {how}")
    if again := result["replayed_digest"]:
        same = again == result["digest"]
        lines.append(
            f"so does the digest, {again}" if same else f"FAILED: the digest is {again}, not {result['digest']}"
        )
    elif not result["tolerance"]:
        lines.append(f"the run has no digest of iteration {result['last']}; a checkpoint's iteration has one")
    return "\n".join(lines)


def layouts(result: dict[str, Any], top: int) -> str:
    parts = [f"The longest sample that fits has {result['longest']:,} tokens."] if "longest" in result else []
    if teacher := result.get("teacher"):
        parts += [_teacher(teacher), ""]
    if tower := result.get("tower"):
        parts += [_tower(tower), ""]
    if samplers := result.get("samplers"):
        parts += [_samplers(samplers), ""]
    parts.append(_layouts(result, top))
    for each in result.get("later", ()):
        heading = f"From iteration {each['start']:,}, a phase has a layout of its own. Below, that is iteration 1."
        parts += ["", heading, _layouts(each, top)]
    return "\n".join(parts)


def _tower(tower: dict[str, Any]) -> str:
    return (
        f"The vision tower and the projector have {tower['parameters'] / 1e6:,.0f} million parameters. "
        "The memory below is for samples that are all images.\n"
        f"The speeds are for text. Each token of an image takes {tower['token_flops'] / 1e9:,.1f} GFLOP more, which is "
        f"{tower['times_the_text']:.1f} times what the text model's layers take for it."
    )


def _samplers(samplers: dict[str, Any]) -> str:
    count = " to ".join(map(str, dict.fromkeys(samplers["replicas"])))
    where = f"Samplers: {count}, each on {samplers['tensor']} of the devices. The ranks have the rest."
    room = (
        f"{samplers['cache_bytes'] / _GIB:.1f} GiB are left for its KV cache, which holds "
        f"{samplers['rollouts_at_once']:,} rollouts of full length."
    )
    fix = "It does not fit; raise sampler.tensor, with vLLM" + ", or give it devices of its own" * samplers["shared"]
    verdict = room if samplers["fits"] else f"{fix}."
    return (
        f"{'The samplers take turns with the ranks on their devices.' if samplers['shared'] else where}\n"
        f"A sampler holds {samplers['weight_bytes'] / _GIB:.1f} GiB of weights, and reads "
        f"{samplers['update_bytes'] / _GIB:.2f} GiB from the ranks after a step. {verdict}"
    )


def _teacher(teacher: dict[str, Any]) -> str:
    validation = "" if teacher["counts_validation"] else ", beside the validation samples'"
    scores = f"{teacher['top_k']} likeliest tokens" if teacher["top_k"] else "scores"
    return (
        f"The teacher's {scores} take {teacher['bytes_for_a_token']:,} bytes for each "
        f"trained token, and at most {teacher['store_bytes'] / 1e9:,.3f} GB in all{validation}.\n"
        f"On the recipe's own ranks it scores at {teacher['layout']} in {teacher['needed_bytes'] / _GIB:.1f} GiB, "
        f"which {'fits' if teacher['fits'] else 'does not fit; ' + TOO_LARGE_ADVICE}."
    )


def _settings_in_words(settings: dict[str, Any]) -> str:
    words = [f"ZeRO-{settings['parallel.zero']}", f"micro {settings['batch.micro_size']}"]
    switches = "parallel.sequence", "memory.offload", "memory.offload_activations"
    words += [key.partition(".")[2] for key in switches if settings[key]]
    if settings["memory.recompute"] != "none":
        words.append(settings["memory.recompute"])
    return ", ".join(words)


def _sizes(result: dict[str, Any]) -> str:
    """Describe the choice at each size. Consecutive sizes with the same choice share a row."""
    rows: list[list[object]] = [["devices", "layout", "settings", "used", "tokens/s", "a device", "s/iter", "GiB"]]
    for settings, group in itertools.groupby(result["sizes"], key=lambda size: size.get("settings")):
        first, *others = group
        label = f"{first['devices']}-{others[-1]['devices']}" if others else first["devices"]
        if settings is None:
            rows.append([label, "nothing fits", *[""] * 6])
            continue
        rate = first["tokens_per_s"]
        speed = f"{rate:,.0f}", f"{rate / first['used_devices']:,.0f}", f"{first['seconds']:.3g}"
        memory = f"{'<' * first['needed_is_a_bound']}{first['needed_bytes'] / _GIB:.1f}"
        rows.append([label, first["layout"], _settings_in_words(settings), first["used_devices"], *speed, memory])
    hardware = result["hardware"]
    lines = [
        f"Nodes of {hardware['per_node']} x {hardware['name']}, {hardware['memory'] / _GIB:.0f} GiB each, "
        f"{hardware['precision']}: what the run would choose at each size. These are predictions.",
        *_table(rows, left=3),
        "",
    ]
    if result["measured_layouts"] or result["memory_shortages"]:
        lines.append(
            f"They allow for what the run has learned (layouts timed: {result['measured_layouts']}, "
            f"memory shortages: {result['memory_shortages']})."
        )
    if result["smallest_size_problem"]:
        lines.append(f"{result['smallest_size_problem']}.")
    largest = result["recipe"]
    if largest["host_bytes"]:
        lines += _host_memory("The largest size", largest["host_bytes"], hardware["host_memory"])
    if "trace" in result:
        lines += [*_trace(result["trace"], hardware["memory"]), ""]
    return "\n".join([*lines, "To fix the layout of the largest size, add:", shlex.join(largest["overrides"])])


def _layouts(result: dict[str, Any], top: int) -> str:
    if "sizes" in result:
        return _sizes(result)

    def row(label: object, each: dict[str, Any]) -> list[object]:
        seconds = each["seconds"]
        memory = each["memory_bytes"]
        communication = sum(value for key, value in seconds.items() if key.endswith("communication"))
        finish = each["seconds_to_finish"]
        return [
            label,
            each["layout"],
            _settings_in_words(each["settings"]),
            f"{each['tokens_per_s']:,.0f}",
            f"{each['tokens_per_s_per_device']:,.0f}",
            f"{each['mfu']:.0%}",
            f"{seconds['total']:.3g}",
            f"{communication / seconds['total']:.1%}",
            f"{seconds['bubble'] / seconds['total']:.1%}",
            *(f"{size / _GIB:.1f}" for size in memory.values()),
            _duration(finish) if finish else "?",
        ]

    hardware = result["hardware"]
    best = result["layouts"][0]
    as_written = result["recipe"]
    rows: list[list[object]] = [
        ["", "layout", "settings", "tokens/s", "a device", "MFU", "s/iter", "comm", "bubble", "weights", "grads"]
    ]
    rows[0] += ["optim", "activ", "runtime", "GiB", "finish"]
    rows += [row(number, each) for number, each in enumerate(result["layouts"][:top], 1)]
    rows += [row("recipe", as_written)] if as_written else []
    rows += [row("fewest", as_written["smallest"])] if as_written and "smallest" in as_written else []
    fitting = "1 layout fits" if len(result["layouts"]) == 1 else f"{len(result['layouts'])} layouts fit"
    lines = [
        f"{hardware['nodes']} x {hardware['per_node']} x {hardware['name']}, {hardware['memory'] / _GIB:.0f} GiB each, "
        f"{hardware['precision']}: {fitting}. These are predictions.",
        *_table(rows, left=3),
        "",
    ]
    if as_written and as_written.get("fitting_replicas") and not as_written["fits"]:
        smallest = as_written["smallest"]
        fewest, most = as_written["fitting_replicas"]
        lines.append(
            f"The recipe's own layout does not fit at its smallest size, {smallest['layout']}, where a rank needs "
            f"{smallest['memory_bytes']['total'] / _GIB:.1f} GiB. It fits with 'parallel.data=[{fewest},{most}]'."
        )
    elif not as_written or not as_written["fits"]:
        lacking = (
            "devices"
            if not as_written
            else "host memory"
            if all(each["fits"] for each in as_written["phases"])
            else "memory"
        )
        lines.append(f"The recipe's own layout needs more {lacking} than this.")
    elif not as_written["recommendable"]:
        lines.append("The recipe's own layout fits by less than the estimate's error; --trace can tell.")
    for phase in as_written["phases"] if as_written and len(as_written["phases"]) > 1 else ():
        lines.append(
            f"From iteration {phase['start']:,} it makes {phase['tokens_per_s']:,.0f} tokens/s in "
            f"{phase['memory_bytes']['total'] / _GIB:.1f} GiB, which {'fits' if phase['fits'] else 'does not fit'}."
        )
    if "replicas" in best:
        shortfall = "" if best["shrinks_as_asked"] else " No layout fits the recipe's smallest number of devices."
        lines.append(f"The best fits at every size from {best['fewest_devices']} devices on.{shortfall}")
    if idle := hardware["nodes"] * hardware["per_node"] - best["devices"]:
        lacks_rows = best["settings"]["parallel.data"] >= result["largest_batch"]
        cause = "; a larger batch.global_size would give them rows" if lacks_rows else ""
        lines.append(f"The best leaves {idle} of the devices idle{cause}.")
    if imbalance := best["expert_imbalance"] or (as_written and as_written["expert_imbalance"]):
        lines.append(
            f"With parallel.expert, the memory allows for a rank that gets {imbalance:g}x its even share of the tokens "
            "in every layer. No token is dropped, so a greater imbalance needs more."
        )
    if best["host_bytes"]:
        lines += _host_memory("The best", best["host_bytes"], hardware["host_memory"])
    if as_written and as_written["host_bytes"] != best["host_bytes"]:
        lines += _host_memory("The recipe's own layout", as_written["host_bytes"], hardware["host_memory"])
    if "trace" in result:
        lines += [*_trace(result["trace"], hardware["memory"]), ""]
    return "\n".join([*lines, "The best, as overrides for `packtrain train`:", shlex.join(best["overrides"])])


def _host_memory(subject: str, needs: dict[str, int], available: int | None) -> list[str]:
    keys = {"offload": "memory.offload", "activations": "memory.offload_activations"}
    shares = " and ".join(f"{needs[part] / _GIB:,.0f} are for {key}" for part, key in keys.items() if needs[part])
    offload = f", of which {shares}" if shares else ""
    lines = [
        f"{subject} needs {needs['required'] / _GIB:,.0f} GiB of host memory on a node{offload}. "
        f"Its snapshots take {needs['snapshots'] / _GIB:,.0f} more, and want a node of "
        f"{needs['with_snapshots'] / _GIB:,.0f} GiB."
    ]
    if available is None and shares:
        lines.append("  That was not checked; give --host-memory-gib.")
    elif available is not None and needs["required"] <= available < needs["with_snapshots"]:
        lines.append(
            f"  With {available / _GIB:,.0f} GiB, a fault may go back to the last checkpoint; "
            "lower checkpoint.every to lose less."
        )
    return lines


def _trace(trace: dict[str, Any], memory: int) -> list[str]:
    share = trace["misaligned_share"]
    verdict = "fits" if trace["fits"] else "does not fit"
    rows = [
        [each["axis"], each["collective"], f"{each['calls']:,} calls", f"{each['sent_bytes'] / _GIB:,.3f} GiB"]
        for each in trace["collectives"]
    ]
    return [
        f"Traced: {trace['layout']} with micro-batches of {trace['micro_size']}. Rank {trace['rank']} is fullest.",
        f"Its tensors peak at {trace['peak_bytes'] / _GIB:.1f} GiB (estimated: {trace['estimated_bytes'] / _GIB:.1f}). "
        f"With the runtime's own memory, that {verdict} in {memory / _GIB:.0f} GiB.",
        *(
            [f"It pins {trace['pinned_host_bytes'] / _GIB:,.1f} GiB of host memory."]
            if trace["pinned_host_bytes"]
            else []
        ),
        "In an iteration it sends:" if rows else "It sends nothing.",
        *(f"  {line}" for line in _table(rows, left=2)),
        f"An iteration launches {trace['launches']:,} kernels, which move at least {trace['traffic_bytes'] / 1e9:,.1f} "
        f"GB of memory. Its matrix products have {trace['flops'] / 1e12:,.1f} TFLOPs. These move the most:",
        *(
            f"  {each['traffic_bytes'] / 1e9:,.1f} GB in {each['launches']:,} launches from {each['function']}"
            for each in trace["work"][:5]
        ),
        f"Times an iteration that the host waits for the device: {trace['host_waits']}",
        *(f"  {each['count']} in {each['place']}" for each in trace["waits"]),
        *(f"  and {each['count']} for a {each['occasion']}, in {each['place']}" for each in trace["occasional_waits"]),
        *([f"warning: {share:.0%} of its products are misaligned, and slow."] if share >= 0.005 else []),
        *(f"FAILED: {problem}" for problem in trace["problems"]),
        *(
            []
            if trace["problems"]
            else ["The traced ranks' collectives match, and no tensor is used on two streams at once."]
        ),
    ]


def _duration(seconds: float) -> str:
    return f"{seconds / 86400:,.1f} d" if seconds >= 86400 else str(timedelta(seconds=round(seconds)))


def checkup(result: dict[str, Any]) -> str:
    lines = []
    for name, node in result["nodes"].items():
        lines += [f"node {printable(name)}", *([] if "error" in node else _table(_facts(node), left=3)), ""]
    for finding in result["findings"]:
        lines.append(printable("warning: node {node}: {problem}; {fix}".format(**finding)))
    return "\n".join(lines if result["findings"] else [*lines, "No problem found."])


def _facts(node: dict[str, Any]) -> list[list[str]]:
    versions = ", ".join(f"{name} {version}" for name, version in node["packages"].items())
    quota = f"a quota of {node['cpu_quota']:g}" if node["cpu_quota"] else "no quota"
    links = [
        f"{node[f'all_reduce_{key}'] / 1e9:.3g} GB/s {where} ({node[f'transport_{key}']})"
        for key, where in (("inside", "within the node"), ("across", "with a neighbour"))
        if f"all_reduce_{key}" in node
    ]
    facts = {
        "versions": f"Python {node['python']}, {versions}",
        "torch": f"CUDA {node['cuda'] or 'no'}, BLAS {node['blas']}, uses {node['cpu_capability']}",
        "CPU": f"{node['cpu']}, has {node['cpu_has']}; {node['cores']} usable cores, {quota}",
        "GPUs": node["gpus"] and f"{len(node['gpus'])} x {node['gpus'][0]['name']}, links: {node.get('gpu_links')}",
        "memory": f"{node['memory_bytes'] / _GIB:.0f} GiB, shared memory {node['shared_memory'] / _GIB:.1f} GiB",
        "matmul": node.get("matmul_flops") and f"{node['matmul_flops'] / 1e9:,.0f} GFLOP/s a device",
        "all-reduce": ", ".join(links),
    }
    rows = [["", label, text] for label, text in facts.items() if text]
    for folder, storage in node["storage"].items():
        free = f", {storage['free'] / _GIB:.0f} GiB free" if storage.get("free") else ""
        rows.append(
            ["", "storage", f"{folder} " + (storage.get("error") or f"takes {storage['write'] / 1e6:.0f} MB/s{free}")]
        )
    return rows
