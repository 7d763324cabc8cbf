"""Every image-text type of the installed Transformers, shrunk, on packed records: right, refused or wrong.

Each is made from Transformers' defaults, with its own processor around a tokenizer of bytes. Its loss and gradients on
packed records with no, one and two images are set beside Transformers' own on one record at a time. The weights and
the images are others than those of Packtrain's own check.

    python -m benchmarks.image_types [TYPE...]
"""

import json
import math
import multiprocessing
import re
import signal
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.utils.logging import disable_progress_bar

from packtrain import InputError, Recipe
from packtrain.data.order.samples import Samples
from packtrain.data.prepare import prepare_data
from packtrain.model.files import weights_folder
from packtrain.model.trained import trained_config
from packtrain.trainer.step.images import with_its_images
from packtrain_models.batch_builder import build_batch
from packtrain_models.errors import ModelError
from packtrain_models.files.weights import initial_weights, load_weights
from packtrain_models.from_transformers.examination import perturb
from packtrain_models.from_transformers.processor import load_processor
from packtrain_models.from_transformers.skeleton import in_one_line, quietly, transformers_config
from packtrain_models.from_transformers.vision_shrinking import shrunk_whole_config
from packtrain_models.from_transformers.whole_model import TowerSkeleton, make_whole_model
from packtrain_models.layers.execution import Execution, sharding_of
from packtrain_models.published import text_config
from packtrain_models.registry import build_model
from packtrain_models.stored.tensors import text_name
from tests.support.image_models import (
    IMAGE_MODELS,
    answer_losses,
    image_model,
    image_records,
    load_whole,
    save_tokenizer,
)

TOLERANCE = 1e-4
_SECONDS = 20
_VOCABULARY = 400
# Packtrain's own functions make the small model, and these of their refusals do not come from a poor default.
_WHATEVER_THE_CONFIG = re.compile("no causal language model|has no vision_config|Could not load any image processor")
_NAMED_TOKENS = (
    *("image", "video", "audio", "boi", "eoi", "boa", "eoa", "vision_start", "vision_end"),
    *("start_image", "end_image", "context_image", "image_start", "image_end", "image_boundary", "image_break"),
)


def _image_settings(model_type, tower):
    """Return what the default image processor needs to fit the tower. Some types borrow Qwen's."""
    if "spatial_merge_size" in tower:
        borrowed = (
            {} if model_type in IMAGE_PROCESSOR_MAPPING_NAMES else {"image_processor_type": "Qwen2VLImageProcessor"}
        )
        return borrowed | {
            "merge_size": tower["spatial_merge_size"],
            "temporal_patch_size": tower.get("temporal_patch_size", 1),
        }
    side = tower.get("image_size")
    side = side[0] if isinstance(side, list | tuple) else side
    if not side or re.search("idefics|smolvlm|docling|lighton", model_type):
        return {}
    square = {"height": side, "width": side}
    grids = {"image_grid_pinpoints": [[side, 2 * side], [2 * side, side]]} if "llava_" in model_type else {}
    is_clip = "clip" in tower.get("model_type", "")
    return {"size": {"shortest_edge": side} if is_clip else square, "crop_size": square, **grids}


def _from_the_defaults(folder, model_type):
    """Write a small checkpoint with the type's default processor, and with the ids that this gives its tokens."""
    raw = transformers_config({"model_type": model_type}).to_dict()
    small, _ = shrunk_whole_config(raw, text_config(raw))
    text, tower = small["text_config"], small["vision_config"]
    text |= {key: _VOCABULARY for key in text if "vocab_size" in key}
    text |= {key: 0.0 for key, value in text.items() if "dropout" in key and value}
    small |= {key: value for key, value in _image_settings(model_type, tower).items() if key in small and "grid" in key}
    (folder / "config.json").write_text(json.dumps(small))
    sizes = {key: tower[key] for key in ("patch_size",) if isinstance(tower.get(key), int)}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes | _image_settings(model_type, tower)))
    stated = {key: small[key] for key in ("vision_feature_select_strategy", "spatial_merge_size") if key in small}
    stated |= {"num_additional_image_tokens": int("clip" in tower.get("model_type", ""))}
    stated |= {key: small[key] for key in ("image_seq_length", "vision_aspect_ratio") if key in small}
    (folder / "processor_config.json").write_text(json.dumps(sizes | stated))
    named = {f"{name}_token": f"<|{name}|>" for name in _NAMED_TOKENS}
    save_tokenizer(folder, named, [], "")
    processor = load_processor(folder)
    own = [value for key, value in vars(processor).items() if re.search("token$|tag$", key) and isinstance(value, str)]
    ends = (getattr(processor, f"vision_{end}_token", None) or "" for end in ("start", "end"))
    ids = save_tokenizer(folder, named, own, processor.image_token.join(ends))
    processor = load_processor(folder)
    ids |= {
        f"{key}_id": processor.tokenizer.convert_tokens_to_ids(value)
        for key, value in vars(processor).items()
        if value in own
    }
    small |= {key: ids[key.replace("_index", "_id")] for key in small if key.replace("_index", "_id") in ids}
    torch.manual_seed(1)
    perturb(model := make_whole_model(small, "cpu"))
    model.save_pretrained(folder)


def _train_in_transformers(folder, model_type):
    image_model(folder, model_type) if model_type in IMAGE_MODELS else _from_the_defaults(folder, model_type)
    path = image_records(folder, 3)
    model, processor = load_whole(folder).eval(), load_processor(folder)
    loss = 0.0
    for record in map(json.loads, path.read_text().splitlines()):
        term = answer_losses(model, processor, record["messages"], [folder / name for name in record["images"]]).sum()
        term.backward()
        loss += term.item()
    assert math.isfinite(loss)
    return path, loss, {text_name(name): each.grad for name, each in model.named_parameters(remove_duplicate=False)}


def _errors(folder, path, expected, gradients):
    data = {"sources": [path], "seq_len": 16384, "cache": folder / "cache"}
    recipe = Recipe(model={"source": folder, "vision": "all"}, data=data, train={"iterations": 1})
    config = trained_config(recipe)
    prepared = prepare_data(recipe, config.vocab_size)
    rows = Samples(prepared.plan, prepared.root).train([0])
    assert len(rows.documents[0]) == 3
    shard = build_model(config, Execution())
    load_weights(shard, initial_weights(config, 0, weights_folder(recipe.model, config)))
    batch = build_batch(
        *(torch.from_numpy(each[:, : rows.tokens]) for each in (rows.input_ids, rows.labels, rows.position_ids))
    )
    run = SimpleNamespace(config=config, recipe=recipe, data=prepared.plan)
    loss = shard(with_its_images(batch, run, SimpleNamespace(is_first_stage=True, tokens_root=prepared.root)))
    loss.backward()
    difference = total = 0.0
    for parameter in shard.parameters():
        ours = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        names = dict.fromkeys(each.name for each in sharding_of(parameter).slices)
        if not all(name in gradients for name in names):  # the native families name the experts' tensors otherwise
            continue
        found = [gradients[name].flatten() for name in names if gradients[name] is not None]
        theirs = torch.cat(found) if found else torch.zeros(1)
        difference += (ours.flatten() - theirs).square().sum().item()
        total += theirs.square().sum().item()
    return abs(loss.item() / expected - 1), (difference / total) ** 0.5


def _time_out(*_):
    raise TimeoutError(f"over {_SECONDS} s")


def outcome(model_type):
    torch.set_num_threads(1)
    disable_progress_bar()
    signal.signal(signal.SIGVTALRM, _time_out)
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS)
    with tempfile.TemporaryDirectory() as scratch, quietly():
        try:
            TowerSkeleton({"model_type": model_type})
        except ModelError as error:
            if "is implemented" in str(error):
                return "refused", str(error)
        try:
            trained = _train_in_transformers(Path(scratch), model_type)
        except Exception as error:
            return "refused" if _WHATEVER_THE_CONFIG.search(str(error)) else "not set up", in_one_line(error)
        signal.setitimer(signal.ITIMER_VIRTUAL, 3 * _SECONDS)
        try:
            errors = _errors(Path(scratch), *trained)
        except (InputError, ModelError) as error:
            return "refused", re.sub(r"^\S+config.json: ", "", str(error))
        except Exception as error:
            return "FAILED", in_one_line(error)
    return "right" if max(errors) <= TOLERANCE else "WRONG", "loss {:.0e}, gradient {:.0e}".format(*errors)


def main():
    types = sys.argv[1:] or list(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    counts = Counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        for model_type, (verdict, text) in zip(types, pool.map(outcome, types), strict=True):
            counts[verdict] += 1
            print(f"{model_type}: {verdict}: {text}", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["WRONG"] or counts["FAILED"]))


if __name__ == "__main__":
    main()
