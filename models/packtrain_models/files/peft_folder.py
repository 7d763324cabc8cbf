"""Reading a LoRA adapter in PEFT's format, under the names of the parameter table. Imports no torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from safetensors import SafetensorError

from packtrain_models.adapters import (
    is_expert_stack,
    pair_names,
    projection_shape,
    projections,
    vocabulary_modules,
    weight_name,
    weight_of,
)
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.files.hf_folder import ADAPTER_WEIGHTS, PEFT_PREFIX
from packtrain_models.files.peft_experts import take_expert_pairs
from packtrain_models.files.peft_settings import MERGE_IT, PeftSettings, multimodal_name
from packtrain_models.parameters import is_adapter, lora_names, new_rows_name
from packtrain_models.stored.tensors import (
    ReadableTensor,
    StoredTensor,
    is_in_an_inner_text_model,
    tensors_in_file,
    text_name,
)

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter's settings, without its values."""

    modules: list[str]
    rank: int
    alpha: float
    scale: float
    dropout: float = 0.0
    in_full: Sequence[str] = ()  # the base model's tensors that train beside the LoRA matrices
    exceptions: Mapping[str, tuple[int, float]] = field(default_factory=dict)  # modules of another rank or scale
    token_ids: Sequence[int] = ()  # the tokens whose rows the adapter holds
    is_rank_stabilized: bool = False


class LoraUpdate(NamedTuple):
    """A pair of LoRA matrices that is added to a weight as that is read."""

    a: StoredTensor
    b: StoredTensor
    scale: float

    def rows(self, start: int, stop: int) -> Tensor:
        """Return these rows of the scaled product B @ A, in fp32."""
        return self.scale * self.b.read(start, stop).float() @ self.a.read(0, self.a.shape[0]).float().flatten(1)


@dataclass(frozen=True)
class AdapterTensors:
    """An adapter's file, sorted by what is done with each tensor."""

    settings: PeftSettings
    tensors: dict[str, ReadableTensor]  # those that replace a tensor of the parameter table
    sizes: dict[str, tuple[int, float]]  # each adapted module's rank and scale
    updates: dict[str, LoraUpdate]  # of weights such as a router's, which have no LoRA here and so train in full
    # The token ids and the values of a table's trained rows, by the name that those rows have in the parameter table.
    token_rows: dict[str, tuple[list[int], StoredTensor]]
    outside_the_text_model: dict[str, StoredTensor]  # such as a vision tower's, under their names in the file

    @classmethod
    def read(cls, folder: Path, config: ModelConfig) -> AdapterTensors:
        settings = PeftSettings.read(folder)
        stored, outside = _stored_tensors(folder, config)
        tensors: dict[str, ReadableTensor] = {}
        sizes = {}
        for stack, pair in take_expert_pairs(stored, settings, config).items():
            tensors |= dict(zip(lora_names(stack), (pair.a, pair.b), strict=True))
            sizes[stack] = pair.rank, pair.scale
        possible = [*projections(config), *vocabulary_modules(config)]
        for module in possible:
            if module not in sizes and any(name in stored for name in pair_names(config, module)):
                sizes[module] = settings.rank_of(module), settings.scale_of(module)
        updates = {}
        for name in config.base_parameters:
            module = name.removesuffix(".weight")
            if module not in sizes and all(matrix_name in stored for matrix_name in lora_names(module)):
                a, b = map(stored.pop, lora_names(module))
                updates[name] = LoraUpdate(a, b, settings.scale_of(module))
        token_rows = {}
        for table in (config.embedding, config.architecture.output):
            if (ids := settings.token_ids(table)) and new_rows_name(table) in stored:
                token_rows[new_rows_name(table)] = ids, stored.pop(new_rows_name(table))
        # Beside LoRA on a table over the vocabulary, PEFT saves that table too, and loads it over the model's.
        for module in vocabulary_modules(config):
            for key in stored.keys() & {f"{module}.weight", f"{module}.base_layer.weight"}:
                stored[weight_name(config, module)] = stored.pop(key)
        in_order = {module: sizes[module] for module in possible if module in sizes}
        return cls(settings, {**stored, **tensors}, in_order, updates, token_rows, outside)


def _stored_tensors(folder: Path, config: ModelConfig) -> tuple[dict[str, StoredTensor], dict[str, StoredTensor]]:
    """Return the text model's tensors under its own names, and those of the rest of a multimodal model."""
    path = folder / ADAPTER_WEIGHTS
    try:
        stored = {key.removeprefix(PEFT_PREFIX): tensor for key, tensor in tensors_in_file(path).items()}
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{path} cannot be read ({error}); save the adapter with PEFT's save_pretrained") from None
    is_multimodal = any(map(is_in_an_inner_text_model, stored))
    vision = config.vision
    untrained = (name for name in stored if vision and vision.owns(name) and vision.trains != "all")
    if vision and (name := next((each for each in untrained if vision.trains == "frozen" or is_adapter(each)), None)):
        raise ModelError(f"{folder} changes {name}, which model.vision={vision.trains} leaves alone; set it to all")
    outside = {
        name: tensor
        for name, tensor in stored.items()
        if is_multimodal
        and not is_in_an_inner_text_model(name)
        and not (name.startswith("lm_head.") or (vision and vision.owns(name)))
    }
    has_the_old_name = any(".block_sparse_moe." in name for name in config.base_parameters)
    block = ".block_sparse_moe." if has_the_old_name else ".mlp."  # Transformers 5 renamed it in Mixtral
    in_text_model = {
        text_name(name).replace(".block_sparse_moe.", block): tensor
        for name, tensor in stored.items()
        if name not in outside
    }
    return in_text_model, outside


def read_adapter(folder: Path, config: ModelConfig, knows_new_tokens: bool = True) -> Adapter:
    """Read the settings of the adapter in `folder`, and check its tensors against the model.

    Any setting or tensor that would be lost raises a `ModelError` that names it.
    """
    file = AdapterTensors.read(folder, config)
    settings = file.settings
    modules = list(file.sizes)
    saved = _saved_in_full(file, config)
    _check_shapes(file, saved, config, knows_new_tokens)
    if not modules:
        raise ModelError(f"{folder / ADAPTER_WEIGHTS} holds no LoRA matrix for this model; use the adapter's own base")
    _check_targets(file, saved, config)
    if (
        config.tie_word_embeddings
        and settings.raw.get("ensure_weight_tying")
        and {*modules} & {*vocabulary_modules(config)}
    ):
        raise ModelError(
            f"{settings.path} has ensure_weight_tying with LoRA on the tied table, which is not implemented; {MERGE_IT}"
        )
    token_ids = list(dict.fromkeys(token for ids, _ in file.token_rows.values() for token in ids))
    if knows_new_tokens and (unknown := [token for token in token_ids if token >= config.vocab_size]):
        raise ModelError(
            f"{settings.path} has trainable_token_indices {str(unknown)[:80]}, but model.add_tokens gives the ids "
            f"{list(config.new_tokens)}; list the tokens that the adapter was trained with"
        )
    usual = settings.rank, settings.scale_of("")
    in_full = [name for name in (*saved, *file.updates) if not config.base_parameters[name].buffer]
    exceptions = {module: size for module, size in file.sizes.items() if size != usual}
    known_ids = [token for token in token_ids if token < config.vocab_size]
    return Adapter(
        modules,
        settings.rank,
        float(settings.alpha),
        usual[1],
        settings.dropout,
        in_full,
        exceptions,
        known_ids,
        settings.is_rank_stabilized,
    )


def _saved_in_full(file: AdapterTensors, config: ModelConfig) -> list[str]:
    """Return the tensors of the modules that `modules_to_save` names. PEFT passes over a name that matches none."""
    endings = tuple(map(text_name, file.settings.modules_to_save))
    names = {name: name for name in config.base_parameters} | {config.architecture.output: config.output}

    def is_saved(name: str, tensor: str) -> bool:
        if any(f".{ending}." in f".{name}" for ending in endings):
            return tensor in file.tensors or not config.base_parameters[tensor].buffer
        # To PEFT, `gate` also means `shared_expert_gate`.
        return tensor in file.tensors and any(f"{ending}." in name for ending in endings)

    tensors = list(dict.fromkeys(tensor for name, tensor in names.items() if is_saved(name, tensor)))
    if config.tie_word_embeddings and config.embedding in tensors and not file.settings.raw.get("ensure_weight_tying"):
        raise ModelError(
            f"{file.settings.path} has the tied table in modules_to_save, of which PEFT trains separate copies; set "
            "model.config.tie_word_embeddings=false"
        )
    return tensors


def _check_shapes(file: AdapterTensors, saved: Sequence[str], config: ModelConfig, knows_new_tokens: bool) -> None:
    folder = file.settings.path.parent
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    tables = shapes.keys() & {weight_name(config, name) for name in vocabulary_modules(config) if name in file.sizes}
    needed = {name: config.parameters[name].shape for name in (*saved, *tables)}
    for module, (rank, _) in file.sizes.items():
        outputs, inputs = projection_shape(config, module)
        experts = weight_of(config, module).shape[:-2]
        needed |= zip(pair_names(config, module), ((*experts, rank, inputs), (*experts, outputs, rank)), strict=True)
    for name, update in file.updates.items():
        shapes[name], needed[name] = (update.b.shape[0], update.a.shape[-1]), config.parameters[name].shape
    for name, (ids, rows) in file.token_rows.items():
        shapes[name], needed[name] = rows.shape, (len(ids), config.parameters[config.embedding].shape[1])
    for name, shape in needed.items():
        found = shapes.pop(name, "missing")
        may_grow = config.vocab_size in shape and not knows_new_tokens and found != "missing"
        if found != shape and not may_grow:
            raise ModelError(f"{name} is {found} in {folder}, but this model needs {shape}; use the adapter's own base")
    if shapes:
        raise ModelError(
            f"{folder} has {next(iter(shapes))}, which is no LoRA matrix of one of this model's projections"
        )


def _check_targets(file: AdapterTensors, saved: Sequence[str], config: ModelConfig) -> None:
    """Check that the adapter's config and its file name the same modules.

    PEFT adapts what the config names, and not what the file holds.
    """
    settings = file.settings
    stacks = [module for module in projections(config) if is_expert_stack(config, module)]
    possible = [*projections(config), *(() if settings.targets_all_linear_layers else vocabulary_modules(config))]
    linear = [
        candidate for candidate in possible if candidate not in stacks and weight_name(config, candidate) not in saved
    ]
    spellings = ((module, name) for module in linear for name in (module, multimodal_name(module, config.vision)))
    targets = {
        module for module, name in spellings if settings.targets(name) or settings.targets_parameter(f"{name}.weight")
    }
    targets |= {stack for stack in stacks if stack in file.sizes or settings.targets_parameter(stack)}
    if other := sorted({*file.sizes} ^ targets):
        is_in_the_file = other[0] in file.sizes
        problem = "has matrices for it, which PEFT would pass over" if is_in_the_file else "has no matrices for it"
        raise ModelError(
            f"{settings.path} and its weights disagree on {other[0]}: the file {problem}; correct its targets"
        )
