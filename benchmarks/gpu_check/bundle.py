"""Gather the wheels that a GPU image with torch and Transformers usually lacks, for a machine with no network.

    make gpu-bundle [GPU_PYTHON=3.12]

They go into gpu-bundle/, which travels with the checkout. `make gpu-check` uses them from there and installs nothing.
"""

import argparse
import importlib.util
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "gpu-bundle"
WITH_THEIR_DEPENDENCIES = ("einops", "greenlet", "hjson", "pydantic")  # the others would bring torch along
PACKAGES = ("bitsandbytes", "deepspeed", *WITH_THEIR_DEPENDENCIES)


def gather(python_version):
    pip, common = [sys.executable, "-m", "pip"], ["--quiet", "--constraint", ROOT / "constraints.txt"]
    constraints, stamp = (ROOT / "constraints.txt").read_text(), FOLDER / "constraints.txt"
    if not stamp.exists() or stamp.read_text() != constraints:  # wheels for other Pythons stay, but no older versions
        shutil.rmtree(FOLDER, ignore_errors=True)
    # DeepSpeed is published only as source, which builds to a wheel of pure Python.
    subprocess.run([*pip, "wheel", *common, "--no-deps", "--wheel-dir", FOLDER, "deepspeed"], check=True)
    target = ["--only-binary", ":all:", "--python-version", python_version, "--dest", FOLDER]
    subprocess.run([*pip, "download", *common, *target, "--no-deps", "bitsandbytes", "fla-core"], check=True)
    subprocess.run([*pip, "download", *common, *target, *WITH_THEIR_DEPENDENCIES], check=True)
    stamp.write_text(constraints)


def unpack(scratch):
    """The folders to put first on the path: none if this Python has the packages itself."""
    missing = [name for name in PACKAGES if not importlib.util.find_spec(name)]
    major, minor = sys.version_info[:2]
    has_wheels = any(FOLDER.glob(f"pydantic_core-*-cp{major}{minor}-*.whl"))
    if not missing and (importlib.util.find_spec("fla") or not has_wheels):  # only recurrent layers need that one
        return []
    if not has_wheels:
        sys.exit(
            f"This Python lacks {', '.join(missing)}, and {FOLDER} has no wheels for it. On a machine with a network, "
            f"run `make gpu-bundle GPU_PYTHON={major}.{minor}`, and bring that folder along."
        )
    return [extract(scratch)]


def extract(scratch):
    for wheel in FOLDER.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch / "bundle")
    return scratch / "bundle"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python_version", help="the GPU machine's, such as 3.12")
    gather(parser.parse_args().python_version)
    wheels = list(FOLDER.glob("*.whl"))
    print(f"{FOLDER} has {len(wheels)} wheels, {sum(each.stat().st_size for each in wheels) / 1e6:.1f} MB in all")
