"""Python environments with this one's dependencies, but without Packtrain or with a real install of it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]


def dependencies_only(folder):
    """Returns its environment variables. A folder that a .pth file names does not get its own .pth files read."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["PATH"] = f"{folder}/bin:/usr/bin:/bin"
    found = subprocess.run(["python", "-P", "-c", "import packtrain"], env=variables, capture_output=True, text=True)
    assert "No module named 'packtrain'" in found.stderr
    return variables


def pip(variables, *arguments):
    options = "--quiet", "--no-deps", "--no-index", "--no-build-isolation"
    subprocess.run(["python", "-m", "pip", *arguments, *options], env=variables, check=True)


def git_copy(folder):
    """A repository of the checkout's files as they are now."""
    for name in ("platform", "models", "recipes"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm copy"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True)
    return folder
