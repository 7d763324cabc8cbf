"""An export's model card. It is meant to be published, so it names no local path and holds no secret."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

import yaml

from packtrain.checkpoint.store import StoredCheckpoint
from packtrain.metrics.fields import task_scores
from packtrain.recipe.recipe import Recipe
from packtrain.runs.folder import RunFolder
from packtrain.runs.records.journal import read_lines

FILE = "README.md"
_METHODS = {
    "lm": "next-token prediction",
    "dpo": "direct preference optimisation (DPO)",
    "orpo": "odds ratio preference optimisation (ORPO)",
    "simpo": "simple preference optimisation (SimPO)",
    "kto": "Kahneman-Tversky optimisation (KTO)",
    "reward": "a Bradley-Terry loss on preference pairs, as a reward model",
    "distill": "distillation",
    "policy": "reinforcement learning",
}
# These keys say where and how fast the run trained, or hold free text, and not what it trained.
_LEFT_OUT = {
    **dict.fromkeys(("run", "track", "profile", "checkpoint", "parallel", "memory", "sampler"), True),
    "data": {"cache", "store", "disk_budget_gb", "keep_steps"},
    "evaluation": {"prompts"},
}
_FOLDER_OF_CODE = re.compile(r"(objective|optim|rollouts)\.path|.*code_path")
_SECRET = re.compile(r"(?i)secret|passw|credential|auth|webhook|(key|token)$")
_PATH = re.compile(r"""(?<![\w.<|}%*-])(?:[a-z][a-z0-9+]*://|~?/)[^\s"']+""")


def model_card(checkpoint: StoredCheckpoint, recipe: Recipe, folder: RunFolder, is_adapter: bool) -> str:
    """Return the card of this checkpoint's export, in the form that the Hugging Face hub reads."""
    base = _public(recipe.model.source)
    is_on_the_hub = base is not None and base == recipe.model.source and "/" in base
    sources = recipe.by_phase()[max(recipe.by_phase())].data.sources
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if recipe.objective.kind == "reward" else "text-generation",
        "base_model": base if is_on_the_hub else None,
        "datasets": [source.hub for source in sources if source.hub and _public(source.hub) == source.hub],
        "tags": ["packtrain", *([recipe.objective.kind] if recipe.objective.kind in _METHODS else [])],
    }
    method = _METHODS.get(recipe.objective.kind) or f"the objective {_code(recipe.objective.kind)}"
    method += " with QLoRA" if recipe.lora and recipe.model.quantize else " with LoRA" if recipe.lora else ""
    names = ", ".join(_code(_public(source.name or source.origin)) for source in sources)
    settings = recipe.model_dump(mode="json", exclude_defaults=True, exclude=_LEFT_OUT)  # type: ignore[arg-type]
    scores = [f"| {_code(name)} | {value:.6g} |" for name, value in _scores(folder, checkpoint.iteration)]
    lines = [
        f"---\n{_yaml({key: value for key, value in header.items() if value})}---\n",
        f"# {_code(PurePosixPath(folder.location.path).name)}\n",
        f"Packtrain trained this {'adapter' if is_adapter else 'model'} for {checkpoint.iteration:,} iterations.\n",
        f"- Base model: {_code(base) if base else 'none, since it began from random weights'}",
        f"- Method: {method}",
        f"- Data: {names or 'rows from a program of its own'}\n",
        *(["## Final scores\n", "| figure | value |", "|---|---|", *scores, ""] if scores else []),
        "## Recipe\n",
        "Files appear under their names alone. The layout is left out, since it does not decide the result.\n",
        _fenced(_yaml(_public(settings)), "yaml\n"),
    ]
    return "\n".join(lines) + "\n"


def _scores(folder: RunFolder, iteration: int) -> Iterator[tuple[str, float]]:
    """Yield the loss of this iteration, and the results of the last validation up to it."""
    figures: dict[str, Any] = {}
    for _, record in read_lines(folder.metrics):
        if record["iteration"] > iteration:
            break
        figures |= {name: value for name, value in record.items() if re.fullmatch("loss|reward|validation_.*", name)}
        figures |= {
            f"{task}.{name}": value for task, each in task_scores(record).items() for name, value in each.items()
        }
    return ((_public(name), value) for name, value in figures.items() if isinstance(value, float))


def _public(value: Any, key: str = "") -> Any:
    """Return a recipe's value with each path or URL cut down to its last name, and without anything like a secret."""
    if isinstance(value, Mapping):
        inner = {name: f"{key}.{name}".lstrip(".") for name in value}
        kept = (name for name in value if not _FOLDER_OF_CODE.fullmatch(inner[name]))
        return {name: _public(value[name], inner[name]) for name in kept}
    if isinstance(value, list):
        return [_public(each, key) for each in value]
    if not isinstance(value, str):
        return value
    if _SECRET.search(key):
        return "(left out)"
    if _PATH.match(value):  # a whole value may have spaces in it
        return _last_name(value)
    return _PATH.sub(lambda found: _last_name(found[0]), value)


def _last_name(path: str) -> str:
    return re.sub(r"^.*@(?=.*[.:])", "", PurePosixPath(re.split(r"[?#](?=\w+=)", path)[0]).name)


def _yaml(values: Any) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)


def _code(text: str) -> str:
    """Return a user's text as a Markdown code span, in which none of it is markup."""
    one_line = json.dumps(text, ensure_ascii=False)[1:-1].replace("|", "\\|")
    fence = "`" * (_most_backticks(one_line) + 1)
    return f"{fence} {one_line} {fence}" if len(fence) > 1 else f"`{one_line}`"


def _fenced(text: str, opening: str) -> str:
    fence = "`" * max(_most_backticks(text) + 1, 3)
    return f"{fence}{opening}{text}{fence}"


def _most_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
