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
from packtrain.layout.devices import choose_precision
from packtrain.layout.ranks import Layout
from packtrain.metrics.log import Log
from packtrain.metrics.records import validation_fields
from packtrain.model.exported import export_model
from packtrain.model.files import model_config
from packtrain.node.fork_server import ForkServer
from packtrain.node.host import torch_has_cuda
from packtrain.node.local import describe_node, run_locally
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


def _without_dropout(recipe: Recipe) -> dict[str, float]:
    """Training refuses a model that has it, and scoring never applies it."""
    config = model_config(recipe.model)
    if config.implementation == "native":
        return {}
    from packtrain_models.from_transformers.examination import sources_of_randomness

    return {f"model.config.{key}": 0.0 for key in sources_of_randomness(config.written)}


def evaluate(target: str, data: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    with _model_of(target) as (described, checkpoint), contextlib.ExitStack() as stack:
        log = stack.enter_context(Log())
        base = {"model": {"preset": "tiny"}, "data": {"sources": [data]}, "train": {"iterations": 1}}
        recipe = Recipe.model_validate(base).override(described).override(overrides).anchored()
        recipe = recipe.override({"data.validation": [dict(source) for source in recipe.data.sources]})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UnexportableBias)
            prepared = PreparedRun.prepare(recipe.override(_without_dropout(recipe)), log)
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
        launch = prepared.launch(layout, device, precision, 0, iterations=0, restore=restore, entry=EVALUATE)
        scores: list[tuple[float, int]] = []
        for message in run_locally(server, node, launch, prepared.data.root, prepared.weights):
            if isinstance(message, tuple):
                scores.append(message)
                samples = prepared.data.plan.phases[0].validation_samples
                log.bar("scoring", len(scores) * recipe.batch.global_size / layout.data, samples)
    tokens = sum(count for _, count in scores)
    fields = validation_fields({"loss": sum(loss for loss, _ in scores) / max(tokens, 1)}, tokens)
    return {key.removeprefix("validation_"): value for key, value in fields.items()}
