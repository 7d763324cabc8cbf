"""Everything that a GPU can show of the real engine in bf16, within a deadline, without Ray or a network.

    make gpu-check [CHECKS="speed lora"] [REPORT=gpu-check.json] [DEADLINE=570]
    python -m benchmarks.gpu_check --device cpu --shrink

The most telling checks come first. Each runs in a process of its own, so a crash or a hang costs only that check, and
the report is written again after each. Checks that the deadline cuts off are named, to be given to another command.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_check import bundle

ROOT = Path(__file__).parents[2]
# In their order, with the seconds after which each is taken to hang. Those that show whether training is right come
# first, with the features that most runs use at their head. The long timings come last.
CHECKS = {
    "environment": 90,
    "parity": 180,
    "kernels": 90,
    "memory": 180,
    "resume": 150,
    "kept_process": 300,
    "combinations": 300,
    "exact": 150,
    "exact_tensor": 300,
    "fast_paths": 420,
    "families": 420,
    "learning": 180,
    "loop": 180,
    "packed": 300,
    "lora": 360,
    "speed": 300,
    "parallel": 300,
    "experts": 300,
    "long": 300,
    "qlora": 360,
    "dpo": 360,
}
_SHORTEST_CHECK = 15  # seconds; with less left, none is begun


def run_check(name, seconds, options, scratch, environment):
    result, log = Path(scratch, f"{name}.json"), Path(scratch, f"{name}.log")
    size = "shrunk" if options.shrink else "full"
    command = [sys.executable, "-m", "benchmarks.gpu_check.checks", name, options.device, size, scratch]
    started = time.monotonic()
    with (
        log.open("w") as out,
        subprocess.Popen(command, stdout=out, stderr=out, env=environment, process_group=0) as process,
    ):
        try:
            ending = f"it ended with status {process.wait(seconds)}"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            ending = f"it was stopped after {seconds:.0f} s"
    # A check that did not reach its verdict still leaves the figures that it had measured.
    found = {"passed": False, "error": ending} | (json.loads(result.read_text()) if result.exists() else {})
    if found["passed"]:
        del found["error"]
    else:
        found["log"] = log.read_text(errors="replace")[-4000:]
    return found | {"seconds": round(time.monotonic() - started, 1)}


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(CHECKS))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--shrink", action="store_true", help="small models, no compiling and no speed targets")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--deadline", type=float, default=570, help="seconds for all of the checks together")
    options = parser.parse_args()
    if unknown := set(options.checks) - CHECKS.keys():
        parser.error(f"there is no check named {min(unknown)}; the checks are {', '.join(CHECKS)}")
    return options


def main():
    options, started = parse(), time.monotonic()
    left = [name for name in CHECKS if name in (options.checks or CHECKS)]
    report = {"version": 2, "device": options.device, "passed": False, "checks": {}, "not_run": left}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(report, indent=1))  # a path that cannot be written fails before any GPU time
    with tempfile.TemporaryDirectory() as scratch:
        paths = [ROOT, ROOT / "platform", ROOT / "models", *bundle.unpack(Path(scratch)), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))), "HF_HUB_OFFLINE": "1"}
        while left and (seconds := options.deadline - (time.monotonic() - started)) >= _SHORTEST_CHECK:
            name = left.pop(0)
            found = report["checks"][name] = run_check(name, min(CHECKS[name], seconds), options, scratch, environment)
            report["passed"] = not left and all(each["passed"] for each in report["checks"].values())
            options.out.write_text(json.dumps(report, indent=1))
            verdict = found.get("skipped") or ("passed" if found["passed"] else f"FAILED: {found['error']}")
            print(f"{name}: {verdict} ({found['seconds']:.0f} s)", flush=True)
    print(f"wrote {options.out}")
    if left:
        print(f'The deadline left no time for the rest: make gpu-check CHECKS="{" ".join(left)}" REPORT=rest.json')
    sys.exit(0 if report["passed"] else 1)


if __name__ == "__main__":
    main()
