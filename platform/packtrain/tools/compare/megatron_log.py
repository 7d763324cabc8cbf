"""The iteration lines and the argument list of a Megatron-style log, among whatever else it holds."""

from __future__ import annotations

import contextlib
import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from packtrain.errors import InputError
from packtrain.storage.location import Location
from packtrain.text.encoding import detect_encoding

LONGEST_LINE = 1 << 16  # characters; the rest of a longer one is read as further lines
_ITERATION = re.compile(r"iteration\s+(\d{1,15})\s*/\s*\d+\s*\|", re.I)
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[A-Za-z]")
_ARGUMENT = re.compile(r"(?<![\w.])([a-z][a-z0-9_]{1,60}) \.{3,80} (\S{1,200})\s*$")
_LAYOUT = re.compile(r"layout: TP(\d+) x PP(\d+) x DP(\d+) = (\d+) ranks")
_WORLD = re.compile(r"using world size: (\d+)")
# DeepSpeed prints its own settings in the same form. Its `world_size` is only the number of replicas.
_DEEPSPEED_LINE = re.compile(r"\[config\.py:\d+:print\w*\]")
# By the label in lower case without its spaces: what it is, and the factor to that unit.
_LABELS = {
    "elapsedtimeperiteration(ms)": ("seconds", 1e-3),
    "elapsedtimeperiteration(s)": ("seconds", 1),
    "consumedsamples": ("consumed_samples", 1),
    "consumedtokens": ("consumed_tokens", 1),
    "globalbatchsize": ("batch", 1),
    "actualseqlen": ("seq_len", 1),
    "averageoveralltoken/sec": ("rate", 1),
    "tokenspersecond": ("rate", 1),
    "samplespersecond": ("sample_rate", 1),
    "currseqlen": ("seq_len", 1),
    "averagetoken/sec/gpu": ("device_rate", 1),
    "tokenspergpupersecond(tgs)": ("device_rate", 1),
    "tokenspersecondpergpu": ("device_rate", 1),
    "throughputpergpu(tflop/s/gpu)": ("tflops", 1),
    "tflop/s/gpu": ("tflops", 1),
    "tflops": ("tflops", 1),
}
# The arguments that bear on speed, under the recipe's name for each where it has one.
_ARGUMENTS = {
    "world_size": "devices",
    "seq_length": "data.seq_len",
    "micro_batch_size": "batch.micro_size",
    "tensor_model_parallel_size": "parallel.tensor",
    "pipeline_model_parallel_size": "parallel.pipeline",
    "expert_model_parallel_size": "parallel.expert",
    "data_parallel_size": "parallel.data",
    "context_parallel_size": "parallel.context",
    "ds_sequence_parallel_size": "ds_sequence_parallel_size",
    "model_parallel_size": "parallel.tensor",
    "batch_size": "batch_size",
    "global_batch_size": "batch.global_size",
    "sequence_parallel": "parallel.sequence",
    "zero_stage": "parallel.zero",
    "recompute_granularity": "memory.recompute",
    "num_layers": "model.config.num_hidden_layers",
    "hidden_size": "model.config.hidden_size",
    "ffn_hidden_size": "model.config.intermediate_size",
    "max_position_embeddings": "model.config.max_position_embeddings",
    "params_dtype": "train.precision",
    "use_flash_attn": "use_flash_attn",
    "use_distributed_optimizer": "use_distributed_optimizer",
    "overlap_grad_reduce": "overlap_grad_reduce",
}


@dataclass
class MegatronLog:
    iterations: dict[int, dict[str, float]] = field(default_factory=dict)  # a repeated one keeps its last line
    restarts: set[int] = field(default_factory=set)  # the first logged iteration after each start
    settings: dict[str, int | str] = field(default_factory=dict)  # of the last start
    device_counts: set[int] = field(default_factory=set)  # every one that the last start states


def read_log(location: Location) -> MegatronLog:
    log = MegatronLog()
    last = 0
    starting = False
    for line in _lines(location):
        line = _COLOUR.sub("", line).replace("\xa0", " ")
        starts = list(_ITERATION.finditer(line))  # several ranks may have written into one line
        for found, end in zip(starts, [*(each.start() for each in starts[1:]), None], strict=False):
            if "seconds" in (values := _values(line[found.end() : end])):
                if starting or int(found[1]) < last:
                    log.restarts.add(int(found[1]))
                last = int(found[1])
                starting = False
                log.iterations[last] = log.iterations.get(last, {}) | values
        if not starts and (settings := _settings(line)):
            if not starting:
                log.device_counts = set()
            count = settings.get("devices")
            if isinstance(count, int):
                log.device_counts.add(count)
            log.settings |= settings
            starting = True
    if not log.iterations:
        raise InputError(
            f"{location} has no line such as `iteration 20/ 1000 | elapsed time per iteration (ms): 5245.2 |`; "
            "give a run folder, or the log of the last rank, which is the one that Megatron prints them on"
        )
    return log


def _settings(line: str) -> dict[str, int | str]:
    if _DEEPSPEED_LINE.search(line):
        stage = re.search(r"zero_optimization_stage \.{3,80} (\d)", line)
        return {"parallel.zero": int(stage[1])} if stage else {}
    if " ..." in line and (found := _ARGUMENT.search(line)) and found[1] in _ARGUMENTS:
        return {_ARGUMENTS[found[1]]: int(found[2]) if found[2].isdecimal() else found[2].lower()}
    if found := _LAYOUT.search(line):
        keys = "parallel.tensor", "parallel.pipeline", "parallel.data", "devices"
        return dict(zip(keys, map(int, found.groups()), strict=True))
    return {"devices": int(found[1])} if (found := _WORLD.search(line)) else {}


def _values(text: str) -> dict[str, float]:
    values = {}
    *fields, rest = text.split("|")
    for each in fields if fields else [rest]:  # after the last bar there is only a cut or foreign line
        label, _, value = each.partition(":")
        if known := _LABELS.get("".join(label.lower().split())):
            with contextlib.suppress(ValueError):
                if 0 < (number := float(value)) < math.inf:
                    values[known[0]] = number * known[1]
    return values


def _lines(location: Location) -> Iterator[str]:
    try:
        with location.open() as file:
            raw = io.BufferedReader(file)
            stream = io.BufferedReader(gzip.GzipFile(fileobj=raw)) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            text = io.TextIOWrapper(stream, detect_encoding(stream.peek(4096)[:4096]), errors="replace")
            with contextlib.suppress(EOFError):  # a compressed log that is still being written
                while line := text.readline(LONGEST_LINE):
                    yield line
    except (OSError, zlib.error) as error:
        raise InputError(f"{location} cannot be read ({error}); give a run folder or a log file") from None
