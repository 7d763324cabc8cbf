"""The model as a recipe trains it: with its new tokens, LoRA, its objective's tensors, and what is frozen."""

from __future__ import annotations

import functools
from pathlib import Path

from packtrain.errors import InputError
from packtrain.model.files import adapter_folder, model_config
from packtrain.plugins.objectives import ObjectiveCode, load_objective
from packtrain.plugins.user_code import Modules, import_model_code
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.sections import Lora, Model
from packtrain_models.adapters import projections, with_frozen, with_lora, with_new_rows
from packtrain_models.balancing import with_balance
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.family import Use
from packtrain_models.files.peft_folder import Adapter, read_adapter

DEFAULT_RANK = 16


def trained_config(
    recipe: Recipe,
    new_tokens: tuple[int, ...] | None = None,
    objective: ObjectiveCode | None = None,
    iteration: int = 1,
) -> ModelConfig:
    """Without `new_tokens`, which only the tokenizer can tell, it serves for estimates and early checks."""
    model = recipe.at(iteration).model
    config = _checked(model, model_config(model)).with_new_tokens(new_tokens or ())
    use = Use(
        seq_len=max(each.data.seq_len for each in recipe.by_phase().values() if each.model == model),
        adds_tokens=config.vocab_size > (config.initial_vocab_size or config.vocab_size),
        starts_from_the_seed=not recipe.model.source,
        balance=recipe.moe.balance,
    )
    if refusal := config.architecture.refusal(use):
        raise InputError(refusal)
    if recipe.moe.balance != "none" and not config.routers:
        raise InputError(f"moe.balance is {recipe.moe.balance}, but this model has no experts; remove it")
    objective = objective or load_objective(recipe.objective)
    key = "lora"
    try:
        if recipe.lora:
            adapter = _adapter(recipe.lora, config, knows_new_tokens=new_tokens is not None)
            config = with_lora(config, adapter.modules, adapter.rank, adapter.scale)
        key = "objective.kind"
        if objective.pickled and (added := getattr(objective.create(), "parameters", None)):
            config = config.with_parameters(added(config))
        key = "model.freeze"
        config = with_new_rows(with_frozen(config, recipe.model.freeze))
    except ModelError as error:
        raise InputError(f"{key}: {error}") from None
    if not any(spec.trains for spec in config.parameters.values()):
        raise InputError("model.freeze leaves nothing to train; remove a glob, or add lora")
    return with_balance(config, recipe.moe.balance)


def _checked(model: Model, config: ModelConfig) -> ModelConfig:
    """A model of Transformers' with the way that trains it rightly, and with any code that it needs on a rank."""
    if config.implementation == "native":
        return config
    from packtrain_models.from_transformers.examination import examined

    load_code = None
    if model.code:
        modules = Modules.around(model.code, import_model_code(model.code, model.code_path))
        load_code = functools.partial(modules.load, model.code)
    try:
        return examined(config, load_code)
    except ModelError as error:
        raise InputError(f"model_type {config.model_type}: {error}") from None


def _adapter(lora: Lora, config: ModelConfig, knows_new_tokens: bool) -> Adapter:
    if (folder := adapter_folder(lora)) is None:
        rank = lora.rank or DEFAULT_RANK
        return Adapter(projections(config, lora.targets), rank, lora.alpha or 2 * rank)
    adapter = read_adapter(folder, config, knows_new_tokens)
    _refuse_other_settings(lora, adapter, folder)
    return adapter


def _refuse_other_settings(lora: Lora, adapter: Adapter, folder: Path) -> None:
    if adapter.dropout and lora.dropout is None:
        raise ModelError(
            f"{folder} has lora_dropout = {adapter.dropout}, which is not implemented; set lora.dropout=0 to go on "
            "without dropout"
        )
    targets = sorted({module.rpartition(".")[2] for module in adapter.modules})
    stated = {"rank": lora.rank, "alpha": lora.alpha, "targets": sorted(lora.targets or ())}
    for key, own in {"rank": adapter.rank, "alpha": adapter.alpha, "targets": targets}.items():
        if stated[key] and stated[key] != own:
            raise ModelError(f"{key} is {stated[key]}, but the adapter in {folder} has {own}; remove lora.{key}")


def check_later_models(recipe: Recipe, first: ModelConfig, objective: ObjectiveCode) -> None:
    """A phase may change how positions are encoded, but none of the tensors."""
    for start in (start for start in recipe.restarts if recipe.at(start).model != recipe.at(start - 1).model):
        try:
            later = trained_config(recipe, objective=objective, iteration=start)
        except InputError as error:
            raise InputError(f"in the phase from iteration {start}, {error}") from None
        if changed := [name for name, spec in first.parameters.items() if later.parameters.get(name) != spec]:
            raise InputError(
                f"the phase from iteration {start} would change the shape of {changed[0]}, since this model learns "
                "its positions; leave its model.config as it is"
            )
