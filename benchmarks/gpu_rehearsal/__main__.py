"""All of the CUDA path that needs no card, on PyPI's CUDA builds of the oldest and the newest torch that is allowed.

    make gpu-rehearsal [STEPS="trace compile"]

Each build gets an environment of about 5 GB under .rehearsal/, which is kept. It is made like a GPU machine's image:
without Ray or Packtrain, and with DeepSpeed and pydantic only from `make gpu-bundle`. The steps are:

    trace     every shipped GPU recipe, at full size and then with every rank of a smaller cluster
    compile   every fused kernel, for sm_80, sm_90 and sm_100
    values    the Triton kernels, Packtrain's and flash-linear-attention's, in Triton's interpreter beside plain torch
    check     `make gpu-check`, shrunk and on the CPU
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_check import bundle

ROOT = bundle.ROOT
STEPS = {
    "trace": [["benchmarks.gpu_rehearsal.recipes"]],
    "compile": [["benchmarks.gpu_rehearsal.compiling", architecture] for architecture in ("80", "90", "100")],
    "values": [["tests.support.interpreted_kernels", "grouped", "autotuning", "recurrent"]],
    "check": [
        ["benchmarks.gpu_check", "--device", "cpu", "--shrink", "--deadline", "1800", "--out", "{folder}/check.json"]
    ],
}
IMAGE = (
    "transformers", "peft", "pandas", "pyarrow", "psutil", "pyyaml", "rich", "requests", "xxhash",
    "cloudpickle", "einops", "msgpack", "ninja", "py-cpuinfo", "fla-core",
    "numpy<2.4",  # the interpreter of torch 2.11's Triton calls int() on arrays, which numpy 2.4 refuses
)  # fmt: skip


def allowed_versions():
    """The oldest and the newest minor version."""
    oldest, limit = re.search(r'"torch>=(2\.\d+),<2\.(\d+)"', (ROOT / "pyproject.toml").read_text()).groups()
    return oldest, f"2.{int(limit) - 1}"


def environment_for(version):
    """Its Python. Whatever it lacks is installed."""
    python = ROOT / ".rehearsal" / f"torch-{version}" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", f"torch=={version}.*", *IMAGE], check=True)
    probe = "import sys, torch; print('%d.%d' % sys.version_info[:2], torch.__version__, torch.version.cuda)"
    python_version, build, cuda = subprocess.check_output([python, "-c", probe], text=True).split()
    if cuda == "None":
        sys.exit(f"pip chose torch {build}, which has no CUDA; remove {python.parents[1]}, and install from PyPI")
    print(f"== torch {build}, Python {python_version}", flush=True)
    bundle.gather(python_version)
    return python


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=", ".join(STEPS))
    steps = parser.parse_args().steps or list(STEPS)
    if unknown := set(steps) - STEPS.keys():
        parser.error(f"there is no step named {min(unknown)}; the steps are {', '.join(STEPS)}")
    failed = []
    for version in allowed_versions():
        python = environment_for(version)
        with tempfile.TemporaryDirectory() as scratch:
            for step in steps:
                # `gpu_check` must find the bundle by itself, as it will on a GPU machine.
                unpacked = [] if step == "check" else [bundle.extract(Path(scratch))]
                paths = os.pathsep.join(map(str, (ROOT, ROOT / "platform", ROOT / "models", *unpacked)))
                for words in STEPS[step]:
                    command, started = [word.format(folder=python.parents[1]) for word in words], time.monotonic()
                    variables = {"PYTHONPATH": paths, "TRITON_INTERPRET": str(int(step == "values"))}
                    variables["HF_HUB_OFFLINE"] = "1"  # bitsandbytes would otherwise look for a kernel on the hub
                    status = subprocess.run([python, "-m", *command], env=os.environ | variables).returncode
                    name = f"{' '.join([step, *command[1:2] * (step == 'compile')])} on torch {version}"
                    print(
                        f"{name}: {'FAILED' if status else 'passed'} ({time.monotonic() - started:.0f} s)", flush=True
                    )
                    failed += [name] * bool(status)
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
