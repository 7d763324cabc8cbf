"""Everything that one GPU can show of the real engine in bf16, in under 13 minutes, without Ray or a network.

    make gpu-check
    python -m benchmarks.gpu_check --device cpu --shrink

Each check runs in a process of its own, so a crash or a hang costs only that check. The report is written again
after each one.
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

# The seconds that each check may take. Time that one does not need goes to those after it.
CHECKS = {
    "environment": 30,
    "kernels": 40,
    "parity": 80,
    "resume": 50,
    "exact": 60,
    "memory": 90,
    "speed": 170,
    "lora": 160,
    "dpo": 100,
}


def run_check(name, seconds, options, scratch):
    result, log = Path(scratch, f"{name}.json"), Path(scratch, f"{name}.log")
    size = "shrunk" if options.shrink else "full"
    command = [sys.executable, "-m", "benchmarks.gpu_check.checks", name, options.device, size, scratch]
    started = time.monotonic()
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out, process_group=0) as process:
        try:
            ending = f"it ended with status {process.wait(seconds)}"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            ending = f"it was stopped after {seconds:.0f} s"
    found = json.loads(result.read_text()) if result.exists() else {"passed": False, "error": ending}
    if not found["passed"]:
        found["log"] = log.read_text(errors="replace")[-4000:]
    return found | {"seconds": round(time.monotonic() - started, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(CHECKS))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--shrink", action="store_true", help="small models, no compiling and no speed targets")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    options = parser.parse_args()
    if unknown := set(options.checks) - CHECKS.keys():
        parser.error(f"there is no check named {min(unknown)}; the checks are {', '.join(CHECKS)}")
    report, started, allowed = {"version": 1, "device": options.device, "checks": {}}, time.monotonic(), 0
    with tempfile.TemporaryDirectory() as scratch:
        for name, seconds in CHECKS.items():
            allowed += seconds
            if name in (options.checks or CHECKS):
                found = run_check(name, allowed - (time.monotonic() - started), options, scratch)
                report["checks"][name] = found
                report["passed"] = all(each["passed"] for each in report["checks"].values())
                options.out.write_text(json.dumps(report, indent=1))
                print(f"{name}: {'passed' if found['passed'] else 'FAILED: ' + found['error']}", flush=True)
    print(f"wrote {options.out}")
    sys.exit(0 if report["passed"] else 1)


if __name__ == "__main__":
    main()
