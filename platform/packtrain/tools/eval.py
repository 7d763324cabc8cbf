"""Scoring a run or a Hugging Face model on this machine."""

from __future__ import annotations

import contextlib
import json
import re
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from packtrain.checkpoint.export import config_of
from packtrain.checkpoint.references import Reference, is_run
from packtrain.checkpoint.store import StoredCheckpoint
from packtrain.data.report import describe_what_is_not_scored
from packtrain.errors import InputError
from packtrain.layout.devices import choose_precision, oldest_capability
from packtrain.layout.ranks import Layout
from packtrain.metrics.log import Log
from packtrain.metrics.records import validation_fields
from packtrain.model.exported import export_model, initial_reader, recipe_of_the_base
from packtrain.model.files import published_config
from packtrain.model.reward_head import is_a_classifiers_config
from packtrain.model.trained import without_dropout
from packtrain.node.fork_server import ForkServer
from packtrain.node.host import torch_has_cuda
from packtrain.node.launch import EVALUATE, Generation, Launch
from packtrain.node.local import describe_node, messages_of, start_locally
from packtrain.plugins.objectives import load_objective
from packtrain.preparation.initial_weights import loses_its_merge_in_bf16
from packtrain.preparation.launch_plans import LaunchPlanner
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.model import Lora, Model
from packtrain.recipe.recipe import Recipe
from packtrain.sdk.run import Run
from packtrain.storage.location import Location
from packtrain.text.printable import printable
from packtrain.text.progress import bar_hidden
from packtrain_models.files.hf_folder import ADAPTER_CONFIG

# The keys that bear on a score, or on how it is computed. A key that is not listed would do nothing, and is refused.
_KEYS = (
    *(f"model.{key}" for key in Model.model_fields if key not in ("source", "preset", "freeze", "trainable_token_ids")),
    *(f"lora.{key}" for key in Lora.model_fields),
    *(f"objective.{key}" for key in ("kind", "options", "path")),
    *(f"data.{key}" for key in ("sources", "seq_len", "chat_template", "overlong", "broken", "cache")),
    *(f"parallel.{key}" for key in ("tensor", "context", "pipeline", "data", "expert", "sequence")),
    *(f"train.{key}" for key in ("device", "precision", "compile", "exact", "exact_tensor", "validate_samples")),
    "batch",
    "memory.recompute",
    "evaluation.tasks",
)
_OF_THE_DATA = ("objective", "data.sources", "data.overlong", "data.broken", "train.validate_samples")
_BASE = {"model": {"preset": "tiny"}, "data": {"sources": ["DATA"]}, "train": {"iterations": 1}}


def _is_under(key: str, prefixes: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{prefix}.") for prefix in prefixes)


def _refuse_idle_keys(recipe: Recipe, typed: Collection[str], has_data: bool) -> None:
    for key in sorted(typed):
        if not _is_under(key, _KEYS) or re.fullmatch(r"data\.sources\.\d+\.(weight|name)", key):
            hints = {
                "evaluation.prompts": "`packtrain generate` answers prompts",
                "parallel.devices": "only training chooses its layout, so use parallel.data or parallel.tensor",
            }
            hint = hints.get(key, "remove it")
            raise InputError(f"{key} has no bearing on what `eval` scores; {hint}")
        if _is_under(key, _OF_THE_DATA) and not has_data:
            raise InputError(f"{key} applies to DATA, and none is given; add it, or remove the key")
    if any(_is_under(key, ["lora"]) for key in typed) and not (recipe.lora and recipe.lora.source):
        raise InputError("lora has no source, so there is no adapter to score; add lora.source=ADAPTER")


@contextlib.contextmanager
def _model_of(target: str, is_changed: bool) -> Iterator[tuple[dict[str, Any], StoredCheckpoint | None]]:
    """Yield recipe overrides that describe the target, and the checkpoint that the ranks are to load, if any.

    `is_changed` says that the command changes the model, as an adapter does. A run is then exported first.
    """
    if not is_run(target):
        yield _folder_or_adapter(target), None
        return
    reference = Reference.of(target)
    checkpoint = reference.open()
    recipe = Run(target).recipe.at(checkpoint.iteration)
    with tempfile.TemporaryDirectory() as folder:
        export_model(checkpoint, reference.run, Path(folder), "fp32", "weights" if is_changed else "files")
        is_bytes = (recipe.model.tokenizer or recipe.model.source or "bytes") == "bytes"
        is_bytes &= not checkpoint.about["identity"].get("model.add_tokens")
        model = {"tokenizer": "bytes" if is_bytes else folder, "add_tokens": recipe.model.add_tokens}
        model |= recipe.model.how_it_is_built
        template = Path(folder) / "chat_template.jinja"
        data = {"data.seq_len": recipe.data.seq_len, "data.chat_template": str(template) if template.exists() else None}
        if is_changed:
            yield {"model": model | {"source": folder}, **data}, None
            return
        described = {"model": model | {"config": checkpoint.about["config"]}, "moe.balance": recipe.moe.balance, **data}
        if any(spec.is_frozen for spec in checkpoint.parameters.values()):
            described |= _on_its_initial_weights(checkpoint, reference.run)
        yield described, checkpoint


def _on_its_initial_weights(checkpoint: StoredCheckpoint, run: Location) -> dict[str, Any]:
    """Describe a run with frozen weights as it trained, since a merge that is rounded to 16 bits is another model."""
    initial_reader(checkpoint, run)  # refuses a base that has changed
    recipe = recipe_of_the_base(checkpoint, run)
    model = recipe.model.model_dump() | {"trainable_token_ids": config_of(checkpoint).kept_tokens}
    model["config"] = Run(str(run)).recipe.at(checkpoint.iteration).model.config
    described = {"seed": recipe.seed, "model": model, "lora": recipe.lora and recipe.lora.model_dump()}
    return described | ({"data.chat_template": "chatml"} if recipe.data.chat_template == "chatml" else {})


def _folder_or_adapter(target: str) -> dict[str, Any]:
    """Return the recipe keys for a model's folder, or for a PEFT adapter on the base that it names."""
    folder = Path(target)
    if (folder / "config.json").exists() or not (folder / ADAPTER_CONFIG).exists():
        return {"model": {"source": target}}
    stated = Location.of(folder / ADAPTER_CONFIG).read_json()
    if not stated.get("base_model_name_or_path"):
        raise InputError(f"{target} is an adapter that names no base; use `packtrain eval BASE lora.source={target}`")
    model = {"source": stated["base_model_name_or_path"], "revision": stated.get("revision")}
    return {"model": model, "lora": {"source": target}}


def _with_its_own_objective(recipe: Recipe, target: str) -> Recipe:
    """Have a reward model scored as one, whether the target is its run or its export."""
    if is_a_classifiers_config(published_config(recipe.model)):
        as_a_language_model = {"model.config.architectures": [], "model.config.tie_word_embeddings": True}
        return recipe.override({"objective": "reward", **as_a_language_model})
    is_reward = is_run(target) and Run(target).recipe.objective.kind == "reward"
    return recipe.override({"objective": "reward"}) if is_reward else recipe


def _recipe(
    target: str, described: dict[str, Any], data: str | None, overrides: Sequence[str], scratch: Path
) -> Recipe:
    """Build the recipe that scores the target. Without data or tasks, a run is scored on its own tasks."""
    recipe = Recipe.model_validate(_BASE).override(described | {"data.sources": [data or "DATA"]}).untyped()
    recipe = _with_its_own_objective(recipe, target).untyped().override(overrides)
    _refuse_idle_keys(recipe, recipe.typed, data is not None)
    recipe = recipe.anchored()
    # What is scored is held out. A recipe also needs a source, of which no sample is used.
    is_reward = recipe.objective.kind == "reward"
    unused = {"prompt": "a", "chosen": "b", "rejected": "c"} if is_reward else {"input_ids": [0] * 2 + [1] * 29}
    (scratch / "unused.jsonl").write_text(json.dumps(unused))
    changes: dict[str, Any] = {"data.sources": [str(scratch / "unused.jsonl")]}
    if data is not None:
        changes["data.validation"] = [dict(source) for source in recipe.data.sources]
    elif not recipe.evaluation.tasks:
        if not (tasks := is_run(target) and Run(target).recipe.evaluation.tasks):
            raise InputError("there is nothing to score; give DATA, or --task FILE")
        changes["evaluation.tasks"] = [task.model_dump() for task in tasks]
    # Scoring applies no dropout. A new adapter changes no score, and it freezes the matrices that are to be quantised.
    if recipe.lora or (recipe.model.quantize and not recipe.model.freeze):
        changes["lora.dropout"] = 0
    changes |= {f"model.config.{key}": value for key, value in without_dropout(recipe.model).items()}
    return recipe.override(changes)


def _prepared(recipe: Recipe, log: Log) -> PreparedRun:
    """Prepare the recipe, and say which of the records and their fields are not scored."""
    objective = load_objective(recipe.objective)
    if (objective.pairs and objective.kind != "reward") or objective.fields:
        raise InputError(
            f"`eval` scores text and conversations, and cannot apply objective.kind {objective.kind}; remove it"
        )
    try:
        prepared = PreparedRun.prepare(recipe, log, trains=False)
    except InputError as error:  # the command's DATA is data.sources to its user
        raise InputError(re.sub(r"data\.validation(?=\.\d)", "data.sources", str(error))) from None
    held = prepared.data.report["validation"]
    for line in (*(describe_what_is_not_scored(held) if held else ()), *prepared.questions.notes()):
        with bar_hidden():
            print(printable(line.strip()), file=sys.stderr)
    return prepared


def evaluate(target: str, data: str | None, overrides: Sequence[str] = ()) -> dict[str, Any]:
    changes_the_model = any(re.match(r"(?i)\s*(model|lora)\b", each) for each in overrides)
    with _model_of(target, changes_the_model) as (described, checkpoint), contextlib.ExitStack() as stack:
        log = stack.enter_context(Log())
        recipe = _recipe(target, described, data, overrides, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        prepared = _prepared(recipe, log)
        parallel = recipe.parallel
        layout = Layout.of(parallel, parallel.replicas[0])
        server = ForkServer("cuda" if recipe.train.device != "cpu" and torch_has_cuda() else "cpu")
        stack.callback(server.close)
        node = describe_node(server, "cuda" if recipe.train.device != "cpu" else "cpu")
        device = recipe.train.device if recipe.train.device != "auto" else "cuda" if node["gpus"] else "cpu"
        precision = choose_precision(recipe.train.precision, device, [node])
        if recipe.train.precision == "auto" and prepared.weights and loses_its_merge_in_bf16(prepared.weights):
            precision = "fp32"
        if device == "cuda" and layout.world_size > len(node["gpus"]):
            raise InputError(f"{layout} needs {layout.world_size} GPUs but this machine has {len(node['gpus'])}")
        restore = checkpoint.state if checkpoint else None
        capability = oldest_capability(device, [node])
        plan = LaunchPlanner(prepared, device, precision).plan(layout, memory=0, capability=capability)
        launch = Launch(plan, Generation(restore=restore), EVALUATE)
        scores: list[Any] = []  # each replica's `LossMeans`, for each global batch
        tasks: dict[str, Any] = {}
        ranks = start_locally(server, node, launch, prepared.data.root, prepared.input_folders())
        for message in messages_of(ranks):
            if isinstance(message, tuple):
                scores.append(message)
                samples = prepared.data.plan.phases[0].validation_samples
                log.bar("scoring", len(scores) * recipe.batch.global_size / layout.data, samples)
            elif isinstance(message, dict):
                tasks |= message
    result: dict[str, Any] = {"tasks": tasks} if tasks else {}
    if data is None:
        return result
    weight = sum(means.weight for means in scores)

    def mean_of(name: str) -> float:
        return sum(means.values[name] * means.weight for means in scores) / max(weight, 1)

    fields = validation_fields({"loss": mean_of("loss")}, weight)
    if prepared.objective.pairs:
        figures = {"loss": mean_of("loss"), "accuracy": mean_of("reward_accuracy"), "margin": mean_of("reward_margin")}
        fields = figures | {"pairs": round(weight)}
    held = prepared.data.report["validation"]
    result |= {key: held[key] for key in ("truncated", "dropped") if held[key]}
    return {key.removeprefix("validation_"): value for key, value in fields.items()} | result
