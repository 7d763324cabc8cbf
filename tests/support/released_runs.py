"""Copies of the runs in `tests/released/`, which a test may change."""

import re
import shutil


def copied(folder, target):
    """Copy what a release stored, and point the paths in its recipes at the copy."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    for recipe in target.rglob("*.yaml"):
        recipe.write_text(re.sub(r"/[\w/]*/packtrain-release", str(target), recipe.read_text()))
    return target
