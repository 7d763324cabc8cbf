"""Each command and SDK call on a small and a large input, beside what a user would run in its place.

    python -m benchmarks.commands [COMMAND...] [--inputs FOLDER] [--against CHECKOUT] [--rounds 1] [--cpu-time]

`commands.md` describes the inputs and the other tools.
"""

import argparse
import json
import os
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.command_scripts import SEQ_LEN, TIMED

ROOT = Path(__file__).parents[1]
PROMPTS = [f"Tell me a long story about {number} sailors." for number in range(2, 10)]


class Case(NamedTuple):
    """Two command lines. Each runs in the inputs' folder, and `{out}` is a new path for what it writes."""

    name: str
    input: str
    ours: str
    other: str | None = None  # a function of `command_scripts.py`, and its arguments
    keeps_its_cache: bool = False  # it is timed at its second run, with the same `{out}`


def cases() -> Iterator[Case]:
    for model, nodes in (("llama3-8b", 1), ("qwen3-30b-a3b", 32), ("deepseek-v3", 64)):
        recipe = f"llama3-8b-finetune model.source={model} parallel.tensor=1 batch.global_size=512"
        plan = f"plan {recipe} parallel.sequence=false --gpu H100 --nodes {nodes}"
        yield Case("plan", f"{model}, {8 * nodes} GPUs", plan, f"deepspeed_estimate {model} {nodes}")
    for file, label in (("texts.jsonl", "1 MB of text"), ("chats.jsonl", "20,000 conversations")):
        recipe = f"smollm2-chat model.source=dense data.sources=[{file}] data.seq_len=2048 data.cache={{out}}"
        yield Case("data prepare", label, f"data prepare {recipe}", f"datasets_map dense {file} {{out}}")
        yield Case("data show", label, f"data show {recipe}", keeps_its_cache=True)
    for model in ("dense", "experts"):
        yield Case("load a model", model, f"packtrain_load {model}", f"transformers_load {model}")
        scoring = f"eval {model} held-out.jsonl data.seq_len={SEQ_LEN}"
        yield Case("eval", model, scoring, f"transformers_loss {model} held-out.jsonl")
        models = f"{model} {model}-tuned"
        averaging = f"average {models} --out {{out}} --precision bf16"
        yield Case("average", f"2 x {model}", averaging, f"safetensors_average {{out}} {models}")
    for model, rows in (("dense", 8), ("experts", 64)):
        calls = f"{model} {rows}"
        yield Case("sdk", f"{model}, {rows} rows", f"packtrain_calls {calls} {{out}}", f"transformers_calls {calls}")
    for target, folder, count in (("dense", "dense", 1), ("dense-run", "dense-tuned", 8)):
        asked = shlex.quote(PROMPTS[0]) if count == 1 else "--prompts prompts.txt"
        other = f"transformers_generate {folder} 32 {shlex.join(PROMPTS[:count])}"
        yield Case("generate", f"{target}, {count} x 32 tokens", f"generate {target} {asked} --max-tokens 32", other)
    exporting = "export {}-run {{out}} --precision bf16".format
    yield Case("export", "dense-run", exporting("dense"), "safetensors_export dense-state.pt {out}")
    yield Case("export", "experts-run", exporting("experts"), "peft_merge experts adapter {out}")
    yield Case("verify", "tiny, DP2", "verify quickstart parallel.tensor=1 run.dir={out}")
    yield Case("verify", "Llama 3 8B, shrunk", "verify quickstart parallel.data=1 model.preset=llama3-8b run.dir={out}")
    for script, label in (("one.sh", "1 data set"), ("many.sh", "2,000 data sets")):
        yield Case("convert", label, f"convert {script}")
    for run, label in (("short-run", "100 iterations"), ("long-run", "200,000 iterations")):
        yield Case("report", label, f"report {run} --out {{out}}.html", f"plotly_report {run} {{out}}.html")
        yield Case("status", label, f"status {run}")


def _children_cpu_time() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def timed(case: Case, line: str, checkout: Path, inputs: Path, cpu_time: bool) -> dict[str, float]:
    """Run a command line with the checkout's Packtrain, and return the seconds of the process or of its calls."""
    is_a_script = "_" in line.split()[0]
    program = [sys.executable, "-m", "benchmarks.command_scripts" if is_a_script else "packtrain"]
    paths = os.pathsep.join(map(str, (checkout / "platform", checkout / "models", ROOT)))
    environment = os.environ | {"PYTHONPATH": paths, "PACKTRAIN_CACHE": str(inputs / "cache")}
    clock = _children_cpu_time if cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory(dir=inputs) as scratch:
        command = [*program, *shlex.split(line.format(out=f"{scratch}/out"))]
        for _ in range(1 + case.keeps_its_cache):
            started = clock()
            result = subprocess.run(command, cwd=inputs, env=environment, capture_output=True, text=True)
            seconds = clock() - started
            if result.returncode:
                raise RuntimeError(f"{line} failed: {result.stderr[-2000:]}")
    _, has_calls, calls = result.stdout.rpartition(TIMED)
    return json.loads(calls.splitlines()[0]) if has_calls else {case.name: seconds}


def print_rows(case: Case, arguments: argparse.Namespace, inputs: Path) -> None:
    contenders = {"packtrain": (case.ours, ROOT)}
    if arguments.against:
        contenders[arguments.against.name] = case.ours, arguments.against.absolute()
    if case.other:
        contenders[case.other.split()[0]] = case.other, ROOT
    rounds = [
        {name: timed(case, *contender, inputs, arguments.cpu_time) for name, contender in contenders.items()}
        for _ in range(arguments.rounds)
    ]
    for call in rounds[0]["packtrain"]:
        seconds = {name: statistics.median(each[name][call] for each in rounds) for name in contenders}
        ours = seconds.pop("packtrain")
        others = "".join(f"; {name} {theirs:.2f} s, {theirs / ours:.2f}x" for name, theirs in seconds.items())
        print(f"{call}, {case.input}: {ours:.2f} s{others}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commands", nargs="*", metavar="COMMAND", help="`sdk` stands for score and weights.")
    parser.add_argument("--inputs", type=Path, help="A folder in which to keep the inputs, of 4 GB, for later runs.")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="Also time another checkout's commands.")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true", help="Count CPU time, which other load disturbs less.")
    arguments = parser.parse_args()
    if unknown := {*arguments.commands} - {case.name for case in cases()}:
        parser.error(f"there is no case for {', '.join(unknown)}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as scratch:
        inputs = (arguments.inputs or Path(scratch)).absolute()
        if not (inputs / "done").exists():
            from benchmarks.command_inputs import make_inputs

            inputs.mkdir(exist_ok=True)
            make_inputs(inputs)
        (inputs / "prompts.txt").write_text("\n".join(PROMPTS))
        for case in cases():
            if case.name in arguments.commands or not arguments.commands:
                print_rows(case, arguments, inputs)


if __name__ == "__main__":
    main()
