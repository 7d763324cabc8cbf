"""From the recipe's model section to a config and local folders, downloading from the hub or exporting a run."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from packtrain.checkpoint.export import DTYPES
from packtrain.checkpoint.references import Reference, is_run
from packtrain.checkpoint.state import DamagedState
from packtrain.errors import InputError
from packtrain.model.cache import (
    MODEL_NAME,
    ModelPart,
    atomic_cache_folder,
    cache_of,
    cached_copies,
    cached_revision,
    in_use,
)
from packtrain.plugins.user_code import import_model_code
from packtrain.recipe.inputs import named_inputs
from packtrain.recipe.model import Lora, Model
from packtrain.recipe.recipe import Recipe
from packtrain.storage.local_cache import cache_home, remembered_hash
from packtrain.storage.location import Location, map_in_threads
from packtrain.text.progress import Task, bar_hidden
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.families.presets import PRESETS
from packtrain_models.files.hf_folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX,
    ORIGIN,
    locate_tensors,
    read_json,
    weight_files,
)
from packtrain_models.published import is_multimodal, text_config
from packtrain_models.registry import family_of
from packtrain_models.stored.quantization_config import without_quantization

TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.model",
    "vocab.json", "merges.txt",
)  # fmt: skip
# Transformers also looks for a chat template in tokenizer_config.json.
TEMPLATE_FILES = (
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "chat_template.json",
    "processor_config.json",
)
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
SMALL_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES, *TEMPLATE_FILES, "preprocessor_config.json")
# Of a multimodal model. They come with its weights too, for an export.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
FILES_OF = {
    "files": SMALL_FILES,
    "weights": ("model*.safetensors", INDEX, "config.json", ORIGIN, *PROCESSOR_FILES),
    "adapter": (ADAPTER_CONFIG, ADAPTER_WEIGHTS),
}


class OutOfReach(InputError):
    """This machine cannot get a model that another might."""


def files_matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    """Return the relative paths of the folder's files that match any of these globs."""
    return list(
        dict.fromkeys(
            str(path.relative_to(folder)) for each in patterns for path in sorted(folder.glob(each)) if path.is_file()
        )
    )


def model_config(model: Model) -> ModelConfig:
    if model.preset and model.preset not in PRESETS:
        close = difflib.get_close_matches(model.preset, PRESETS, n=1)
        hint = f"did you mean {close[0]}? The" if close else "the"
        raise InputError(f"model.preset {model.preset} is unknown; {hint} presets are {', '.join(PRESETS)}")
    model = with_the_code_of_its_run(model)
    if model.code:
        import_model_code(model.code, model.code_path)
    where = "model.config"
    try:
        base = PRESETS[model.preset] if model.preset else {}
        if model.source:
            path = local_folder("model.source", model.source, model.revision, "files") / "config.json"
            where = f"{path} with model.config" if model.config else str(path)
            base = text_config(without_quantization(read_json(path)))
        changes = model.config if base else text_config(without_quantization(model.config))
        family = family_of(base | changes, "transformers" if model.code else model.implementation)
        stated = family.overridden(base, changes)
        config = family.read(stated)
        if unknown := family.unread_keys(changes):
            raise ModelError(f"{unknown[0]} is not a config key that Packtrain implements; remove it from model.config")
        if (unknown := family.unread_keys(stated)) and not model.reads_images:  # such configs list many old defaults
            warnings.warn(f"{where}: {', '.join(unknown)}: not used, as in Transformers' own model", stacklevel=1)
        return config
    except ModelError as error:
        raise InputError(f"{where}: {error}") from None


def with_the_code_of_its_run(model: Model) -> Model:
    """Return the model section with the `model.code` of the run that it starts from, if it states none itself.

    A run's checkpoint is built by the module that the run's recipe names in `model.code`.
    """
    recipe = Recipe.stored(Reference.of(model.source).run) if model.source and is_run(model.source) else None
    has_code = recipe and recipe.model.code and not model.code
    return model.model_copy(update=recipe.model.how_it_is_built) if recipe and has_code else model


def published_config(model: Model) -> dict[str, Any]:
    return (
        read_json(local_folder("model.source", model.source, model.revision, "files") / "config.json")
        if model.source
        else {}
    )


def multimodal_config(model: Model) -> dict[str, Any] | None:
    """Return the source's whole config if it is multimodal, so that the model that trains is only a part of it."""
    raw = published_config(model)
    return raw if is_multimodal(raw) else None


def weights_folder(model: Model, config: ModelConfig) -> Path | None:
    """Return the checked folder of the initial weights, or None if the weights start at random."""
    if not model.source:
        return None
    folder = local_folder("model.source", model.source, model.revision, "weights")
    try:
        locate_tensors(config, folder)
    except ModelError as error:
        raise InputError(f"model.source: {error}") from None
    return folder


def origin_of(folder: Path) -> dict[str, Any]:
    """Return what an export's packtrain.json says of it. Any other folder has none."""
    with contextlib.suppress(ModelError):
        return read_json(folder / ORIGIN)
    return {}


def stored_precision(config: ModelConfig, folder: Path) -> str:
    """Return the precision of the folder's embeddings, which a quantised model keeps in its working precision."""
    stored_as = locate_tensors(config, folder)[config.embedding].parts[0].dtype
    return next((precision for precision, (dtype, _) in DTYPES.items() if dtype == stored_as), "bf16")


def weights_digest(folder: Path, whole: bool) -> str:
    """Hash the weight files in a folder.

    By default it reads 64 blocks spread over each file, since two trained models differ nearly everywhere. `whole`
    reads all bytes, for where the run's result keeps depending on the files, as with frozen weights.
    """
    digest = xxhash.xxh3_64()
    paths = [folder / name for name in weight_files(folder)]
    if whole:
        with Task(f"hashing the weights in {folder}"):
            hashes = map_in_threads(lambda path: remembered_hash(Location.of(path), cache_home()), paths)
        digest.update("".join(hashes).encode())
        return digest.hexdigest()
    for path in paths:
        with path.open("rb") as file:
            for block in range(64):
                file.seek(path.stat().st_size * block // 64)
                digest.update(file.read(1 << 14))
    return digest.hexdigest()


def adapter_folder(lora: Lora | None) -> Path | None:
    return local_folder("lora.source", lora.source, lora.revision, "adapter") if lora and lora.source else None


def adapter_digest(folder: Path) -> str:
    return remembered_hash(Location.of(folder / ADAPTER_WEIGHTS), cache_home())


def tokenizer_folder(model: Model) -> Path | None:
    """Return the local folder of the model's tokenizer, or None for the byte tokenizer."""
    name = model.tokenizer or model.source or "bytes"
    if name == "bytes":
        return None
    key = "model.tokenizer" if model.tokenizer else "model.source"
    folder = local_folder(key, name, model.tokenizer_revision if model.tokenizer else model.revision, "files")
    if not any((folder / file).exists() for file in VOCABULARIES):
        raise InputError(f"{key}: {name} holds no tokenizer; set model.tokenizer to a folder, a hub id or bytes")
    return folder


def pinned_revisions(recipe: Recipe, earlier: Recipe | None) -> dict[str, str]:
    """Return overrides that hold each input to one commit or checkpoint: the `earlier` recipe's, or else today's."""
    pins = {}
    earlier_inputs = {named.key: (named.name, named.revision) for named in named_inputs(earlier)} if earlier else {}
    for key, name, revision_key, revision, content in named_inputs(recipe):
        earlier_name, earlier_revision = earlier_inputs.get(key, (None, None))
        if is_run(name):
            pins[key], pins[revision_key] = pinned_checkpoint(key, name, revision, earlier_name, earlier_revision)
        elif content != "adapter" and not os.path.isdir(name):
            if earlier_name == name and not re.fullmatch(r"[0-9a-f]{40}", revision or ""):
                revision = earlier_revision or revision
            pins[revision_key] = local_folder(key, name, revision, "files").name
    return pins


def pinned_checkpoint(
    key: str, name: str, revision: str | None, earlier: str | None, earlier_revision: str | None
) -> tuple[str, str]:
    """Resolve a reference to a run into `RUN@N` and the digest of that checkpoint.

    They are those of an earlier start, if that named the same checkpoint, and else today's.

    A run's newest or best checkpoint changes, and after a rollback so does that of an iteration.
    """
    reference = Reference.of(name)
    if (
        earlier
        and (before := Reference.of(earlier)).run == reference.run
        and reference.which in (None, "best", before.which)
    ):
        reference = before
        revision = revision or earlier_revision
    if revision and isinstance(reference.which, int):
        return str(reference), revision
    try:
        checkpoint = reference.open()
    except InputError as error:
        if not (copies := cached_copies(reference, "*")):
            raise InputError(f"{key}: {error}") from None
        return str(reference), copies[-1].name
    return str(Reference(reference.run, checkpoint.iteration)), checkpoint.digest


def revision_with_weights(name: str, digest: str | None) -> str | None:
    """Find the revision whose weights have this digest, among the cached checkpoints that `RUN@N` has named."""
    copies = cached_copies(Reference.of(name), "weights") if digest else []
    found = (each for each in reversed(copies) if any(weights_digest(each, whole) == digest for whole in (False, True)))
    return next((each.name for each in found), None)


def _exported(key: str, reference: Reference, revision: str | None, part: ModelPart) -> Path:
    """Return a run's checkpoint as a Hugging Face folder in the cache, in fp32.

    The copy stays usable once the checkpoint is gone.
    """
    from packtrain.model.exported import export_model  # which finds that run's own source through this module

    if cached := cached_revision(revision, part):
        return in_use(cached)
    try:
        checkpoint = reference.open(revision)
    except InputError as error:
        if revision or not (copies := cached_copies(reference, part)):
            raise InputError(f"{key}: {error}") from None
        warnings.warn(f"{key}: {reference} is gone; its copy in {copies[-1]} is used", stacklevel=1)
        return in_use(copies[-1])
    reference = Reference(reference.run, checkpoint.iteration)
    folder = in_use(cache_of(reference) / part / checkpoint.digest)
    if not folder.exists():
        with atomic_cache_folder(folder) as draft:
            try:
                export_model(checkpoint, reference.run, draft, "fp32", part)
            except DamagedState as error:
                raise InputError(f"{key}: {reference} is damaged ({error}); name another checkpoint") from None
        (folder.parents[1] / MODEL_NAME).write_text(str(reference), errors="replace")
    return folder


def local_folder(key: str, name: str, revision: str | None, part: ModelPart) -> Path:
    if is_run(name):
        return _exported(key, Reference.of(name), revision, part)
    if os.path.isdir(name):
        return Path(name).absolute()
    if cached := cached_revision(revision, part):
        return in_use(cached)
    if os.path.exists(name) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise InputError(
            f"{key}: {name} is not a folder; give a Hugging Face folder, a run, or a hub id such as org/model"
        )
    from huggingface_hub import snapshot_download

    try:
        with bar_hidden():  # the hub's client draws bars of its own
            return Path(snapshot_download(name, revision=revision, allow_patterns=list(FILES_OF[part])))
    except Exception as error:  # the hub's client has no common base class for network, access and name errors
        reason = str(error).strip().splitlines()[0][:200] if str(error).strip() else type(error).__name__
        raise OutOfReach(
            f"{key}: {name} is not a folder here, and the hub did not give it ({reason}); check the name, "
            "the network and, for a gated model, HF_TOKEN"
        ) from None
