"""Every causal model type of the installed Transformers, shrunk, on packed documents: right, refused or wrong.

Each is saved by Transformers and read as `model.source` is. Its loss and gradients on packed documents are set beside
Transformers' own on one document at a time, with other weights and longer documents than Packtrain's own check uses.
Then it is exported and loaded by Transformers again, and started from the seed. Last, the sampler answers prompts of
uneven lengths, and its log-probabilities are set beside those of Transformers without a cache, padding or a batch.

    python -m benchmarks.model_types [TYPE...]
"""

import json
import math
import multiprocessing
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto
from transformers.utils.logging import disable_progress_bar

from packtrain import InputError, Recipe
from packtrain.model.trained import trained_config
from packtrain.node.host import allowed_threads
from packtrain.sampling.engine import SampledModel
from packtrain.sampling.jobs import Job, seeds_for
from packtrain.sampling.transformers_engine import TransformersEngine
from packtrain_models.batch_builder import build_batch
from packtrain_models.errors import ModelError
from packtrain_models.files.hf_folder import write_weights
from packtrain_models.files.weights import initial_weights, load_weights
from packtrain_models.from_transformers.skeleton import in_one_line, quietly, skeleton_to_read
from packtrain_models.layers.execution import Execution, sharding_of
from packtrain_models.registry import build_model
from tests.support import reference
from tests.support.other_models import shrunk

TOLERANCE = 1e-4
_LENGTHS = (37, 1, 16, 23)
_SECONDS = 120


def is_decoder_only(model_type):
    """Not an encoder, a translation model's decoder, or a multimodal model, whose text model is a type of its own."""
    others = (
        modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    )
    others |= modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
    return model_type not in others and "text_config" not in CONFIG_MAPPING[model_type].sub_configs


def _train_in_transformers(model_type, folder):
    model = reference.load(reference.make_model(folder, shrunk(model_type), seed=1)).train()
    tokens, labels = torch.randint(3, 200, (2, 1, sum(_LENGTHS)))
    rows = tokens, labels, torch.cat([torch.arange(length) for length in _LENGTHS])[None]
    loss, _ = reference.summed_loss(model, *rows)
    loss.backward()
    assert loss.isfinite()
    return model, rows, loss.item()


@torch.no_grad()
def _sampling_error(config, model, read):
    files = {"tokenizer.json": Tokenizer(models.BPE()).to_str().encode()}
    sampled = SampledModel(config, "fp32", 0, sum(_LENGTHS), files)
    engine = TransformersEngine(sampled, "cpu", ())
    engine.load_weights(read, sampled.tensors)
    prompts = [tuple(range(start, start + length)) for start, length in ((5, 7), (30, 13), (100, 11))]
    jobs = [
        Job(prompt, 3 + 2 * n, frozenset(), temperature=1.0, seeds=seeds_for(2, n)) for n, prompt in enumerate(prompts)
    ]
    errors = []
    for job, answers in zip(jobs, engine.generate(jobs), strict=True):
        for tokens, ours, _ in answers:
            # Each token gets a pass of its own, since sparse attention breaks ties differently in a longer sequence.
            for count, token in enumerate(tokens):
                logits = model.eval()(input_ids=torch.tensor([[*job.prompt, *tokens[:count]]]), use_cache=False).logits
                errors.append(abs(ours[count] - logits[0, -1].log_softmax(0)[token].item()))
    return torch.tensor(errors).nan_to_num(math.inf).max().item(), engine.name


def _errors(folder, model, rows, expected):
    source = {"source": folder, "implementation": "transformers"}
    config = trained_config(Recipe(model=source, data={"sources": "none", "seq_len": 77}, train={"iterations": 1}))
    weights = initial_weights(config, 0, folder)
    shard = build_model(config, Execution())
    load_weights(shard, weights)
    loss = shard(build_batch(*rows))
    loss.backward()
    difference = total = 0.0
    as_built = skeleton_to_read(config.written).parameters
    for ours in shard.parameters():
        name = sharding_of(ours).slices[0].name
        theirs = model.get_parameter(name)
        if not as_built[name].requires_grad:  # a table of sines, which `from_pretrained` would let train
            continue
        ours, theirs = (torch.zeros_like(each) if each.grad is None else each.grad for each in (ours, theirs))
        difference += (ours - theirs).square().sum().item()
        total += theirs.square().sum().item()

    def read(name, box):
        weights.read(name, box, values := torch.empty(box.shape))
        return values

    (folder / "export").mkdir()
    write_weights(config.architecture.on_disk(config.base_parameters, read, None), folder / "export", "F32", 1 << 30)
    (folder / "export/config.json").write_text(json.dumps(config.to_hf()))
    with torch.no_grad():
        exported = reference.summed_loss(reference.load(folder / "export"), *rows)[0].item()
        if not config.architecture.not_drawable:
            load_weights(shard, initial_weights(config, 0, None))
            assert shard(build_batch(*rows)).isfinite()
    errors = abs(loss.item() / expected - 1), (difference / total) ** 0.5, abs(exported / expected - 1)
    sampling_error, engine = _sampling_error(config, model, read)
    return (*errors, sampling_error), config.architecture, engine


def _time_out(*_):
    raise TimeoutError(f"over {_SECONDS} s")


def outcome(model_type):
    with tempfile.TemporaryDirectory() as folder, quietly():
        try:
            trained = _train_in_transformers(model_type, Path(folder))
        except Exception as error:
            return "not shrunk or not run by Transformers", in_one_line(error)
        try:
            errors, model, engine = _errors(Path(folder), *trained)
        except (InputError, ModelError) as error:
            return "refused", re.sub(r"^\S+config.json: ", "", str(error))
        except Exception as error:
            return "FAILED", in_one_line(error)
    way = (
        "by document"
        if not model.strategy.is_packed
        else "packed, in part by document"
        if model.strategy.per_document_modules
        else "packed"
    )
    text = "loss {:.0e}, gradient {:.0e}, export {:.0e}, sampling {:.0e} with {}; ".format(*errors, engine)
    text += "; ".join(model.notes)
    return way if max(errors) <= TOLERANCE else "WRONG", text + " (only from stored weights)" * bool(model.not_drawable)


def _timed(model_type):
    torch.set_num_threads(1)
    disable_progress_bar()
    signal.signal(signal.SIGVTALRM, _time_out)
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS)
    started = time.perf_counter()
    return *outcome(model_type), time.perf_counter() - started


def main():
    types = sys.argv[1:] or list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    counts = {True: Counter(), False: Counter()}
    with ProcessPoolExecutor(allowed_threads(), multiprocessing.get_context("fork")) as pool:
        for model_type, (verdict, text, seconds) in zip(types, pool.map(_timed, types), strict=True):
            counts[is_decoder_only(model_type)][verdict] += 1
            print(
                f"{model_type}{'' if is_decoder_only(model_type) else '*'}: {verdict}: {text} [{seconds:.0f} s]",
                flush=True,
            )
    print(f"decoder-only: {dict(counts[True])}\nothers (*): {dict(counts[False])}")
    sys.exit(any(each["WRONG"] or each["FAILED"] for each in counts.values()))


if __name__ == "__main__":
    main()
