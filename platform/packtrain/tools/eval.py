"""Scoring a run or a Hugging Face model on this machine."""

from __future__ import annotations

import contextlib
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from packtrain.checkpoint.references import Reference, is_run
from packtrain.checkpoint.store import Checkpoint
from packtrain.errors import InputError
from packtrain.layout.devices import choose_precision, oldest_capability
from packtrain.layout.ranks import Layout
from packtrain.metrics.log import Log
from packtrain.metrics.records import validation_fields
from packtrain.model.exported import export_model
from packtrain.model.trained import without_dropout
from packtrain.node.fork_server import ForkServer
from packtrain.node.host import torch_has_cuda
from packtrain.node.local import describe_node, messages_of, start_locally
from packtrain.node.messages import EVALUATE
from packtrain.preparation.balance import UnexportableBias
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.recipe import Recipe
from packtrain.sdk.run import Run
from packtrain_models.parameters import is_adapter


@contextlib.contextmanager
def _model_of(target: str) -> Iterator[tuple[dict[str, Any], Checkpoint | None]]:
    """Recipe overrides that describe the target, and its checkpoint if that holds all the weights."""
    if not is_run(target):
        yield {"model": {"source": target}}, None
        return
    reference = Reference.of(target)
    checkpoint = reference.open()
    recipe = Run(target).recipe.at(checkpoint.iteration)
    with tempfile.TemporaryDirectory() as tokenizer:
        is_whole = not any(spec.is_frozen or is_adapter(name) for name, spec in checkpoint.parameters.items())
        export_model(checkpoint, reference.run, Path(tokenizer), "fp32", "files" if is_whole else "weights")
        is_bytes = (recipe.model.tokenizer or recipe.model.source or "bytes") == "bytes"
        is_bytes &= not checkpoint.about["identity"].get("model.add_tokens")
        model = {"config": checkpoint.about["config"], "tokenizer": "bytes" if is_bytes else tokenizer}
        model |= recipe.model.how_it_is_built
        template = Path(tokenizer) / "chat_template.jinja"
        data = {"data.seq_len": recipe.data.seq_len, "data.chat_template": str(template) if template.exists() else None}
        exported = model | {"source": tokenizer, "config": {}}
        whole = {"model": model, "moe.balance": recipe.moe.balance}  # the checkpoint has the routers' biases
        yield (whole | data, checkpoint) if is_whole else ({"model": exported, **data}, None)


def _recipe(
    target: str, described: dict[str, Any], data: str | None, overrides: Sequence[str], scratch: Path
) -> Recipe:
    """Without data or tasks, a run is scored on its own tasks."""
    if data is None:  # a recipe needs a source, of which no sample is then scored
        (scratch / "unused.jsonl").write_text('{"input_ids": [0, 0]}')
    sources = [data or str(scratch / "unused.jsonl")]
    base = {"model": {"preset": "tiny"}, "data": {"sources": sources}, "train": {"iterations": 1}}
    recipe = Recipe.model_validate(base).override(described).override(overrides).anchored()
    if recipe.evaluation.prompts:
        raise InputError("evaluation.prompts are answered by `packtrain generate`; remove them")
    if data is not None:
        recipe = recipe.override({"data.validation": [dict(source) for source in recipe.data.sources]})
    elif not recipe.evaluation.tasks:
        if not (tasks := is_run(target) and Run(target).recipe.evaluation.tasks):
            raise InputError("there is nothing to score; give DATA, or --task FILE")
        recipe = recipe.override({"evaluation.tasks": [task.model_dump() for task in tasks]})
    return recipe.override({f"model.config.{key}": value for key, value in without_dropout(recipe.model).items()})


def evaluate(target: str, data: str | None, overrides: Sequence[str] = ()) -> dict[str, Any]:
    with _model_of(target) as (described, checkpoint), contextlib.ExitStack() as stack:
        log = stack.enter_context(Log())
        recipe = _recipe(target, described, data, overrides, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UnexportableBias)
            prepared = PreparedRun.prepare(recipe, log)
        parallel = recipe.parallel
        layout = Layout.of(parallel, parallel.replicas[0])
        server = ForkServer("cuda" if recipe.train.device != "cpu" and torch_has_cuda() else "cpu")
        stack.callback(server.close)
        node = describe_node(server, "cuda" if recipe.train.device != "cpu" else "cpu")
        device = recipe.train.device if recipe.train.device != "auto" else "cuda" if node["gpus"] else "cpu"
        precision = choose_precision(recipe.train.precision, device, [node])
        if device == "cuda" and layout.world_size > len(node["gpus"]):
            raise InputError(f"{layout} needs {layout.world_size} GPUs but this machine has {len(node['gpus'])}")
        restore = checkpoint.state if checkpoint else None
        capability = oldest_capability(device, [node])
        launch = prepared.launch(
            layout, device, precision, 0, capability=capability, iterations=0, restore=restore, entry=EVALUATE
        )
        scores: list[tuple[float, int]] = []
        tasks: dict[str, Any] = {}
        for message in messages_of(start_locally(server, node, launch, prepared.data.root, prepared.weights)):
            if isinstance(message, tuple):
                scores.append(message)
                samples = prepared.data.plan.phases[0].validation_samples
                log.bar("scoring", len(scores) * recipe.batch.global_size / layout.data, samples)
            elif isinstance(message, dict):
                tasks |= message
    result: dict[str, Any] = {"tasks": tasks} if tasks else {}
    if data is None:
        return result
    tokens = sum(count for _, count in scores)
    fields = validation_fields({"loss": sum(loss for loss, _ in scores) / max(tokens, 1)}, tokens)
    return {key.removeprefix("validation_"): value for key, value in fields.items()} | result
