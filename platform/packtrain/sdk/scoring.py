"""Scoring a run or a Hugging Face model on this machine, and sampling from one."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from packtrain.checkpoint.store import Checkpoint
from packtrain.engine.devices import choose_precision
from packtrain.engine.fork_server import ForkServer
from packtrain.engine.host import torch_has_cuda
from packtrain.engine.local import describe_node, run_locally
from packtrain.engine.messages import EVALUATE
from packtrain.errors import InputError
from packtrain.metrics.log import Log
from packtrain.metrics.records import validation_fields
from packtrain.recipe.layout import Layout
from packtrain.recipe.model_files import model_config, tokenizer_folder, weights_folder
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.sections import Model
from packtrain.runs.exporting import pass_over
from packtrain.runs.folder import RunFolder
from packtrain.runs.job import Job
from packtrain.sdk.run import Run
from packtrain.storage import Place


def _is_run(target: str) -> bool:
    return "://" in target or RunFolder(Place.of(target)).read_summary() is not None


@contextlib.contextmanager
def _model_of(target: str) -> Iterator[tuple[dict[str, Any], Checkpoint | None]]:
    """Recipe overrides that describe the target, and its checkpoint if it is a run."""
    if not _is_run(target):
        yield {"model": {"source": target}}, None
        return
    recipe, folder = Run(target).recipe, RunFolder(Place.of(target))
    checkpoint = next(folder.checkpoints.newest_first(pass_over), None)
    if checkpoint is None:
        raise InputError(f"{target} has no whole checkpoint; let the run save one first")
    with tempfile.TemporaryDirectory() as tokenizer:
        folder.copy_tokenizer(Path(tokenizer))
        is_bytes = (recipe.model.tokenizer or recipe.model.source or "bytes") == "bytes"
        model = {"config": checkpoint.about["config"], "tokenizer": "bytes" if is_bytes else tokenizer}
        template = Path(tokenizer) / "chat_template.jinja"
        data = {"data.seq_len": recipe.data.seq_len, "data.chat_template": str(template) if template.exists() else None}
        yield {"model": model, **data}, checkpoint


def evaluate(target: str, data: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    with _model_of(target) as (described, checkpoint), contextlib.ExitStack() as stack:
        log = stack.enter_context(Log())
        base = {"model": {"preset": "tiny"}, "data": {"sources": [data]}, "train": {"iterations": 1}}
        recipe = Recipe.model_validate(base).override(described).override(overrides).anchored()
        recipe = recipe.override({"data.validation": [dict(source) for source in recipe.data.sources]})
        job, parallel = Job.prepare(recipe, log), recipe.parallel
        layout = Layout(parallel.tensor, parallel.pipeline, parallel.replicas[0])
        server = ForkServer("cuda" if recipe.train.device != "cpu" and torch_has_cuda() else "cpu")
        stack.callback(server.close)
        node = describe_node(server, "cuda" if recipe.train.device != "cpu" else "cpu")
        device = recipe.train.device if recipe.train.device != "auto" else "cuda" if node["gpus"] else "cpu"
        precision = choose_precision(recipe.train.precision, device, [node])
        if device == "cuda" and layout.world_size > len(node["gpus"]):
            raise InputError(f"{layout} needs {layout.world_size} GPUs but this machine has {len(node['gpus'])}")
        restore = checkpoint.state if checkpoint else None
        launch = job.launch(layout, device, precision, 0, iterations=0, restore=restore, entry=EVALUATE)
        scores: list[tuple[float, int]] = []
        for message in run_locally(server, node, launch, job.data.root, job.weights):
            if isinstance(message, tuple):
                scores.append(message)
                log.bar("scoring", len(scores) * recipe.batch.global_size / layout.dp, job.data.plan.validation_samples)
    fields = validation_fields(sum(loss for loss, _ in scores), sum(tokens for _, tokens in scores))
    return {key.removeprefix("validation_"): value for key, value in fields.items()}


def generate(target: str, prompt: str, max_tokens: int, temperature: float, seed: int, raw: bool) -> str:
    """With Transformers, as the exported model's users will: a run is exported to a temporary folder first."""
    with tempfile.TemporaryDirectory() as scratch:
        model = Model(source=str(Run(target).export(Path(scratch) / "model")) if _is_run(target) else target)
        folder, tokenizer_at = weights_folder(model, model_config(model)), tokenizer_folder(model)

        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        device = "cuda" if torch.cuda.is_available() else "cpu"
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_at)
        network = AutoModelForCausalLM.from_pretrained(folder, dtype="auto" if device == "cuda" else torch.float32)
    if tokenizer.chat_template and not raw:
        turn = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    if not (length := inputs["input_ids"].shape[1]):
        raise InputError("the prompt is empty; give some text to continue")
    torch.manual_seed(seed)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    ids = network.to(device).generate(inputs["input_ids"].to(device), max_new_tokens=max_tokens, **sampling)
    return tokenizer.decode(ids[0, length:], skip_special_tokens=True)
