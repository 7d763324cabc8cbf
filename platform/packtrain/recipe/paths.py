"""Where a recipe is, and what its relative paths mean."""

from __future__ import annotations

import difflib
import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from packtrain.errors import InputError
from packtrain.recipe.data import IN_MEMORY, Data, Source
from packtrain.recipe.evaluation import Evaluation
from packtrain.recipe.inputs import named_inputs
from packtrain.recipe.learning import ObjectiveSection, Optim
from packtrain.recipe.model import Lora, Model
from packtrain.recipe.running import RunSection
from packtrain.recipe.sampling import Rollouts
from packtrain.storage.location import Location

BUILTIN = "builtin:"
_JOB_FOLDER = re.compile(r"/runtime_resources/working_dir_files/[^/]+(.*)")


def shipped_folder() -> Path:
    beside_package = Path(__file__).resolve().parents[2]
    in_wheel = beside_package / "packtrain_recipes"
    return in_wheel if in_wheel.is_dir() else beside_package.parent / "recipes"


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in shipped_folder().glob("*.yaml"))


def find_recipe(path_or_name: str) -> Location:
    location = Location.of(path_or_name)
    if not location.is_local:
        return location if location.name.endswith((".yaml", ".yml")) else location / "recipe.yaml"
    if os.path.exists(location.path) and not os.path.isdir(location.path):
        return location
    if _JOB_FOLDER.search(os.getcwd()) and os.path.isfile(brought := f"{path_or_name}.yaml"):
        return Location.of(brought)  # a job that brings the code has the shipped recipes as its folder
    names = shipped_recipes()
    if path_or_name.removesuffix(".yaml") in names:
        return Location.of(shipped_folder() / f"{path_or_name.removesuffix('.yaml')}.yaml")
    if os.path.isfile((location / "run.json").path):
        return location / "recipe.yaml"
    close = difflib.get_close_matches(path_or_name, names, n=1)
    hint = f"did you mean {close[0]}?" if close else f"the shipped recipes are {', '.join(names)}"
    raise InputError(f"{path_or_name} is neither a file nor a shipped recipe; {hint}")


def is_in_a_jobs_folder(path: str) -> bool:
    """Whether the path lies in the temporary folder that Ray unpacks a job into."""
    return bool(_JOB_FOLDER.search(path))


def split_checkpoint(text: str) -> tuple[str, str]:
    """Split `RUN@N` or `RUN@best` into the run and the ending. The ending is empty if there is none."""
    found = re.fullmatch(r"(?is)(.+)(@(?:[0-9]{1,18}|best))/?", text)
    return (found[1], found[2].lower()) if found and not os.path.exists(text) else (text, "")


class _HasPaths(Protocol):
    """The sections of a recipe that name files and folders."""

    model: Model
    lora: Lora | None
    objective: ObjectiveSection
    rollouts: Rollouts | None
    optim: Optim
    evaluation: Evaluation
    data: Data
    run: RunSection

    def sources_by_key(self) -> Mapping[str, Source]: ...


def named_functions(recipe: _HasPaths) -> dict[str, tuple[str, str | None]]:
    """Return the name and the folder of each reward or score function of the user's, by the key of its folder."""
    named = {f"evaluation.tasks.{n}": (task.score, task.code_path) for n, task in enumerate(recipe.evaluation.tasks)}
    named |= {"rollouts": (recipe.rollouts.reward, recipe.rollouts.code_path)} if recipe.rollouts else {}
    return {f"{key}.code_path": (name, folder) for key, (name, folder) in named.items() if name and ":" in name}


def anchor_paths(recipe: _HasPaths, origin: Path | None) -> dict[str, Any]:
    """Return overrides that make local paths absolute: from the current folder, or else from the recipe's folder."""
    model = recipe.model
    data = recipe.data
    run = recipe.run
    sources = recipe.sources_by_key()
    bases = [os.getcwd(), *([os.path.abspath(origin.parent)] if origin else [])]

    def anchor(text: str | None) -> str | None:
        if text is None or text in (IN_MEMORY, "bytes") or text.startswith(BUILTIN) or "://" in text or "\0" in text:
            return text
        name = os.path.expanduser(text)
        for base in bases:
            path = os.path.normpath(os.path.join(base, name))
            if os.path.exists(path) or os.path.exists(f"{path}.idx"):
                return path
            pattern = os.path.normpath(os.path.join(glob.escape(base), name))
            if glob.has_magic(name) and next(glob.iglob(pattern, recursive=True), None):
                return pattern
        return text

    overrides: dict[str, Any] = {}
    for named in named_inputs(recipe):
        name, checkpoint = split_checkpoint(named.name)
        overrides[named.key] = f"{anchor(name)}{checkpoint}"

    def folder_of(module: str) -> str | None:
        top = re.split(r"[.:]", module)[0]
        return next(
            (base for base in bases if os.path.isfile(f"{base}/{top}.py") or os.path.isdir(f"{base}/{top}")), None
        )

    for key, section in (("objective", recipe.objective), ("optim", recipe.optim)):
        if ":" in section.kind:
            overrides[f"{key}.path"] = anchor(section.path) or folder_of(section.kind)
    overrides |= {key: anchor(folder) or folder_of(name) for key, (name, folder) in named_functions(recipe).items()}
    tasks = enumerate(recipe.evaluation.tasks)
    overrides |= {f"evaluation.tasks.{number}.path": anchor(task.path) for number, task in tasks if task.path}
    if model.code:
        overrides["model.code_path"] = anchor(model.code_path) or folder_of(model.code)
    if data.chat_template and "{" not in data.chat_template:
        overrides["data.chat_template"] = anchor(data.chat_template)
    overrides |= {f"{key}.path": anchor(source.path) for key, source in sources.items() if source.path}
    if run.parent:
        parent, which = split_checkpoint(run.parent)
        overrides["run.from"] = f"{Location.of(_outside_job(parent))}{which}"
    if data.cache:
        overrides["data.cache"] = str(Location.of(data.cache))
    if data.replay:
        overrides["data.replay"] = str(Location.of(_outside_job(data.replay)))
    if data.store:
        overrides["data.store"] = str(Location.of(_outside_job(data.store)))
    overrides["run.dir"] = str(Location.of(_outside_job(run.dir or f"runs/{origin.stem if origin else 'run'}")))
    return overrides


def _outside_job(folder: str) -> str:
    """Move a run folder that would lie in a Ray job's current folder to below the home folder.

    A job's current folder is a temporary copy.
    """
    location = Location.of(folder)
    home = os.path.expanduser("~/packtrain")
    if (
        location.is_local
        and _JOB_FOLDER.search(os.getcwd())
        and "://" not in folder
        and not folder.startswith(("/", "~"))
    ):
        return os.path.join(home, folder)
    inside = location.is_local and _JOB_FOLDER.search(os.path.realpath(location.path))
    return os.path.join(home, inside[1].strip("/") or "runs/run") if inside else folder
