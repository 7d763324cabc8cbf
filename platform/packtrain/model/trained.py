"""The model as a recipe trains it: with its new tokens, LoRA, its objective's tensors, and what is frozen."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from packtrain.errors import InputError
from packtrain.model.files import (
    adapter_folder,
    model_config,
    multimodal_config,
    published_config,
    with_the_code_of_its_run,
)
from packtrain.model.groups import check_groups
from packtrain.model.reward_head import with_a_reward_head
from packtrain.model.vision import with_tower
from packtrain.plugins.objectives import ObjectiveCode, load_objective
from packtrain.plugins.optimizers import with_slots_of
from packtrain.plugins.own_optimizer import load_optimizer
from packtrain.plugins.user_code import Modules, import_model_code
from packtrain.recipe.model import Lora, Model
from packtrain.recipe.recipe import Recipe
from packtrain_models.adapters import (
    is_expert_stack,
    kind_of,
    projections,
    tensors_of_modules,
    vocabulary_modules,
    weight_name,
    with_frozen,
    with_lora,
    with_new_rows,
    with_quantized,
)
from packtrain_models.architecture import TrainingNeeds
from packtrain_models.balancing import with_balance
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.files.peft_folder import Adapter, read_adapter
from packtrain_models.files.peft_settings import lora_divisor
from packtrain_models.published import text_config, whole_config
from packtrain_models.quantizations import quantization_named
from packtrain_models.stored.quantization_config import published_quantization, quantization_config
from packtrain_models.stored.tensors import text_name

DEFAULT_RANK = 16


def trained_config(
    recipe: Recipe,
    new_tokens: tuple[int, ...] | None = None,
    objective: ObjectiveCode | None = None,
    iteration: int = 1,
) -> ModelConfig:
    """Return the model's config as the recipe trains it in this iteration.

    Without `new_tokens`, which only the tokenizer can tell, the result serves for estimates and early checks.
    """
    model = recipe.at(iteration).model
    config = with_tower(recipe, _checked(model, model_config(model))).with_new_tokens(new_tokens or ())
    use = TrainingNeeds(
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
            in_full = [*adapter.in_full, *(config.vision.projector if config.vision else ())]
            config = with_lora(config, adapter.modules, adapter.rank, adapter.scale, in_full, adapter.exceptions)
            config = _with_lora_settings(config.with_kept_tokens(adapter.token_ids), adapter, recipe.lora)
        key = "objective.kind"
        if objective.kind == "reward":
            config = with_a_reward_head(config)
        if objective.pickled and (added := getattr(objective.create(), "parameters", None)):
            config = config.with_parameters(added(config))
        key = "model.trainable_token_ids"
        config = _with_trainable_tokens(config, model.trainable_token_ids or (), new_tokens is not None)
        key = "model.freeze"
        config = with_new_rows(with_frozen(config, recipe.model.freeze))
    except ModelError as error:
        raise InputError(f"{key}: {error}") from None
    if config.lora_dropout and (refusal := config.architecture.refusal(use._replace(lora_dropout=True))):
        raise InputError(refusal)
    if not any(spec.trains for spec in config.parameters.values()):
        raise InputError("model.freeze leaves nothing to train; remove a glob, or add lora")
    config = with_balance(_with_any_quantization(model, config), recipe.moe.balance)
    if new_tokens is not None or not _may_add_tokens(recipe):  # their rows may be a tensor that a glob names
        check_groups(recipe, config)
    return with_slots_of(load_optimizer(recipe.optim), config)


def _with_lora_settings(config: ModelConfig, adapter: Adapter, lora: Lora) -> ModelConfig:
    dropout = adapter.dropout if lora.dropout is None else lora.dropout
    if dropout and (output := vocabulary_modules(config)[1]) in adapter.modules:
        raise ModelError(f"dropout is not implemented for LoRA on {output}; set lora.dropout=0, or use other targets")
    return replace(config, lora_dropout=dropout, lora_is_rank_stabilized=adapter.is_rank_stabilized)


def _with_trainable_tokens(config: ModelConfig, ids: Sequence[int], knows_new_tokens: bool) -> ModelConfig:
    if knows_new_tokens and max(ids, default=0) >= config.vocab_size:
        raise ModelError(f"{max(ids)} is beyond the model's vocabulary of {config.vocab_size}; remove it")
    return config.with_kept_tokens([token for token in ids if token < config.vocab_size])


def _may_add_tokens(recipe: Recipe) -> bool:
    return bool(recipe.model.add_tokens or recipe.model.reset_tokens or recipe.data.chat_template)


def scoring_config(model: Model, seq_len: int) -> ModelConfig:
    """Return the config of a model that only scores, with every tensor frozen."""
    model = model.model_copy(update={"config": model.config | without_dropout(model)})
    config = _checked(model, model_config(model))
    if refusal := config.architecture.refusal(TrainingNeeds(seq_len=seq_len)):
        raise InputError(refusal)
    return _with_any_quantization(model, with_frozen(config, ["*"]))


def without_dropout(model: Model) -> dict[str, float]:
    """Return the changes to the model's config that turn its dropout off.

    Training refuses a model that has dropout, and scoring never applies it.
    """
    config = model_config(model)
    if config.implementation == "native":
        return {}
    from packtrain_models.from_transformers.examination import sources_of_randomness

    return dict.fromkeys(sources_of_randomness(config.written), 0.0)


def _with_any_quantization(model: Model, config: ModelConfig) -> ModelConfig:
    """Return the config with the quantisation that the recipe asks for or that the weights are stored in.

    A quantised checkpoint needs no `model.quantize`, and the matrices that it has left alone stay as they are.
    """
    published = published_config(model)
    stored_in = published_quantization(published)
    quantization = quantization_named(model.quantize) if model.quantize else stored_in
    if not quantization:
        return config
    modules = [module for module in projections(config) if not (config.vision and config.vision.owns(module))]
    if stored_in:
        stated = quantization_config(published)
        skipped = [f".{text_name(str(each))}." for each in stated.get("llm_int8_skip_modules") or ()]
        modules = [module for module in modules if not any(each in f".{module}." for each in skipped)]
    # From version 5 on, Transformers stacks the experts, which bitsandbytes then passes over.
    if not model.quantize and not str(published.get("transformers_version")).startswith("4."):
        modules = [module for module in modules if not is_expert_stack(config, module)]
    config = with_quantized(config, modules, quantization)
    if model.quantize and not config.quantization:
        raise InputError(
            "model.quantize quantises the layers' frozen matrices, but none of them is frozen; add lora or "
            "model.freeze, or remove it"
        )
    return config


def _checked(model: Model, config: ModelConfig) -> ModelConfig:
    """Examine a model that uses Transformers' layers, and return its config with what it takes to train it.

    That is the forward strategy that trains it correctly, and any code that it needs on a rank.
    """
    if config.implementation == "native":
        return config
    from packtrain_models.from_transformers.examination import examined
    from packtrain_models.from_transformers.logit_rules import check_the_added_output_layer

    load_code = None
    model = with_the_code_of_its_run(model)
    if model.code:
        modules = Modules.around(model.code, import_model_code(model.code, model.code_path))
        load_code = functools.partial(modules.load, model.code)
    try:
        if whole := whole_config(multimodal_config(model) or {}):
            check_the_added_output_layer(json.dumps(whole), json.dumps(text_config(whole)))
        return examined(config, load_code)
    except ModelError as error:
        raise InputError(f"model_type {config.model_type}: {error}") from None


def _adapter(lora: Lora, config: ModelConfig, knows_new_tokens: bool) -> Adapter:
    if (folder := adapter_folder(lora)) is None:
        rank = lora.rank or DEFAULT_RANK
        in_full = tensors_of_modules(config, lora.modules_to_save)
        if frozen := [
            name
            for name in in_full
            if config.vision and config.vision.owns(name) and not config.parameters[name].trains
        ]:
            raise ModelError(f"modules_to_save has {frozen[0]}, which model.vision leaves frozen; set that to all")
        modules = [each for each in projections(config, lora.targets) if weight_name(config, each) not in in_full]
        if not modules:
            raise ModelError("modules_to_save has every one of the targets; leave some to LoRA, or use model.freeze")
        alpha = lora.alpha or 2 * rank
        is_stabilized = bool(lora.rank_stabilized)
        scale = alpha / lora_divisor(rank, is_stabilized)
        return Adapter(modules, rank, alpha, scale, in_full=in_full, is_rank_stabilized=is_stabilized)
    adapter = read_adapter(folder, config, knows_new_tokens)
    _refuse_other_settings(lora, adapter, folder, config)
    return adapter


def _refuse_other_settings(lora: Lora, adapter: Adapter, folder: Path, config: ModelConfig) -> None:
    if lora.rank_stabilized not in (None, adapter.is_rank_stabilized):
        raise ModelError(f"rank_stabilized is not as the adapter in {folder} has it; remove lora.rank_stabilized")
    for key, stated, in_adapter in (("rank", lora.rank, adapter.rank), ("alpha", lora.alpha, adapter.alpha)):
        if stated and stated != in_adapter:
            raise ModelError(f"{key} is {stated}, but the adapter in {folder} has {in_adapter}; remove lora.{key}")
    kinds = sorted(set(map(kind_of, adapter.modules)))
    if lora.targets and sorted(lora.targets) != kinds and projections(config, lora.targets) != adapter.modules:
        raise ModelError(
            f"targets is {sorted(lora.targets)}, but the adapter in {folder} has {kinds}; remove lora.targets"
        )
    if lora.modules_to_save and {*tensors_of_modules(config, lora.modules_to_save)} != {*adapter.in_full}:
        raise ModelError(f"modules_to_save is not that of the adapter in {folder}; remove lora.modules_to_save")


def check_later_models(recipe: Recipe, first: ModelConfig, objective: ObjectiveCode) -> None:
    """Refuse a phase that changes any of the model's tensors. It may only change how positions are encoded."""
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
