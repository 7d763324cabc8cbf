"""A recipe with its model's table and its tokenised data, from which each start of the ranks is described."""

from __future__ import annotations

import functools
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packtrain.checkpoint.about import CODE_OF, About
from packtrain.data.cache.corpus import SELECTION_VERSION, Corpus, reading_version
from packtrain.data.cache.reading import Tokenizing
from packtrain.data.documents.tokenizer_files import tokenizer_files
from packtrain.data.order.plan import Standing
from packtrain.data.prepare import PreparedData, plan_data, prepare_data
from packtrain.data.step_source import CorpusSource, StepSource, step_source_of
from packtrain.data.tasks.questions import Questions
from packtrain.errors import InputError
from packtrain.layout.exact_layouts import with_exact_tensor
from packtrain.layout.ranks import check_layouts
from packtrain.metrics.log import Log
from packtrain.model.files import (
    adapter_digest,
    adapter_folder,
    multimodal_config,
    tokenizer_folder,
    weights_digest,
    weights_folder,
)
from packtrain.model.teacher import prefix_limit_of
from packtrain.model.trained import check_later_models, trained_config
from packtrain.node.launch import TRAIN
from packtrain.plugins.imports import code_digest
from packtrain.plugins.objectives import ObjectiveCode, load_objective
from packtrain.plugins.optimizers import AdamW, UpdateRule, with_slots_of
from packtrain.plugins.own_optimizer import load_optimizer, optimizer_digest
from packtrain.plugins.user_code import import_model_code
from packtrain.preparation.balance import check_balance
from packtrain.preparation.images import with_vision_stated
from packtrain.preparation.initial_weights import (
    check_base,
    refuse_quantising_a_merge,
    untrainable_end_tokens,
)
from packtrain.preparation.questions import read_questions
from packtrain.preparation.sampling import check_rollouts
from packtrain.preparation.scorer import PreparedScorer
from packtrain.recipe.inputs import INITIAL_ADAPTER, INITIAL_WEIGHTS, named_inputs
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig

_CHANGES_TO_THE_CONFIG = ("new_tokens", "kept_tokens", "initial_vocab_size", "lora_scale", "other_lora_scales")
_LORA_SETTINGS = ("lora_dropout", "lora_is_rank_stabilized")


@dataclass(frozen=True)
class PreparedRun:
    recipe: Recipe
    config: ModelConfig
    weights_digest: str | None  # None for random initial weights, and where only the data is looked at
    data: PreparedData
    entry: str = TRAIN  # the function that each rank runs
    objective: ObjectiveCode = field(default_factory=ObjectiveCode)
    adapter: Path | None = None
    optimizer: UpdateRule = field(default_factory=AdamW)
    multimodal: dict[str, Any] | None = None  # the source's config, if the model is a part of it
    scorer: PreparedScorer | None = None  # None also where only the data is looked at
    questions: Questions = field(default_factory=Questions)
    fetched_weights: Path | None = None  # the initial weights, if this start has had to look at them
    source: StepSource = field(default_factory=CorpusSource)

    @classmethod
    def prepare(
        cls,
        recipe: Recipe,
        log: Log,
        tokenizing: Tokenizing | None = None,
        with_weights: bool = True,
        known: str | None = None,
        trains: bool = True,
        source: StepSource | None = None,
    ) -> PreparedRun:
        """Check the recipe, build the model's parameter table and prepare the data.

        `known` is the digest of the initial weights, which spares a run that continues the fetching of them.

        `trains` is false where the model is only to be scored. `source` is by default the recipe's own.
        """
        source = source or step_source_of(recipe)
        recipe = with_vision_stated(recipe)
        objective = load_objective(recipe.full_objective)
        config = trained_config(recipe, objective=objective)
        check_layouts(recipe, config)
        recipe = with_exact_tensor(recipe, config)
        check_later_models(recipe, config, objective)
        if with_weights and trains:
            check_balance(recipe, config)
        if with_weights and recipe.rollouts:
            check_rollouts(recipe.rollouts, config, objective)
        if with_weights:
            if config.quantization and (missing := config.quantization.missing_library()):
                raise InputError(missing)
            PreparedScorer.of(recipe, config, objective, source)  # for its refusals, before the slow tokenising
        data = prepare_with_bar(recipe, config, log, tokenizing, objective)
        config = trained_config(recipe, data.codec.new_ids, objective)
        prepared = cls(
            recipe, config, known, data, objective=objective, adapter=adapter_folder(recipe.lora), source=source
        )
        prepared = replace(prepared, multimodal=multimodal_config(recipe.model), optimizer=load_optimizer(recipe.optim))
        if with_weights:
            scorer = PreparedScorer.of(recipe, config, objective, source)
            prepared = replace(prepared, scorer=scorer, questions=prepared._read_questions())
        if prepared.scorer:
            prepared.scorer.check_tokenizer(data.codec, data.root, data.all_corpora)
        if with_weights and (prepared.needs_its_initial_weights or not known):
            folder = weights_folder(recipe.model, config)
            if folder:
                check_base(recipe, config, folder)
            if folder and trains:
                refuse_quantising_a_merge(recipe, config, folder)
                prepared = replace(prepared._with_trainable_end_tokens(folder), fetched_weights=folder)
            known = weights_digest(folder, prepared.needs_its_initial_weights) if folder else None
        return replace(prepared, weights_digest=known)

    def _with_trainable_end_tokens(self, folder: Path) -> PreparedRun:
        """Train the row of each end token that the model could otherwise never learn to say."""
        codec = self.data.codec
        ends = self.source.end_tokens(codec, self.data.corpora)
        if not (stuck := untrainable_end_tokens(self.config, folder, codec, ends)):
            return self
        if self.recipe.model.trainable_token_ids is not None:
            warnings.warn(
                f"the base model was never trained to say {', '.join(codec.special_tokens[each] for each in stuck)}, "
                "and model.trainable_token_ids leaves its row frozen, so the model cannot learn to stop there; a new "
                "run without that key trains the row",
                stacklevel=1,
            )
            return self
        recipe = self.recipe.override({"model.trainable_token_ids": stuck})
        return replace(self, recipe=recipe, config=trained_config(recipe, codec.new_ids, self.objective))

    def _read_questions(self) -> Questions:
        section = self.recipe.evaluation
        if not (section.tasks or section.prompts):
            return Questions()
        files = self.tokenizer_files()
        return read_questions(self.recipe, self.config, self.objective, self.data.codec, self.data.root, files)

    def with_optimizer(self, optimizer: UpdateRule) -> PreparedRun:
        return replace(self, optimizer=optimizer, config=with_slots_of(optimizer, self.config))

    def config_at(self, iteration: int) -> ModelConfig:
        """Return the model's config with this iteration's RoPE settings. `config` has those of the first iteration."""
        start = max((each for each in self.recipe.restarts if each <= iteration), default=1)
        if self.recipe.at(start).model == self.recipe.at(1).model:
            return self.config
        if start not in self._later_configs:
            later = trained_config(self.recipe, self.data.codec.new_ids, self.objective, start)
            self._later_configs[start] = replace(later, parameter_changes=self.config.parameter_changes)
        return self._later_configs[start]

    @functools.cached_property
    def _later_configs(self) -> dict[int, ModelConfig]:
        return {}

    def next_restart(self, iteration: int) -> int | None:
        """Return the first iteration after this one that needs other ranks, or None."""
        return next((start for start in self.recipe.restarts if iteration < start <= self.data.iterations), None)

    @functools.cached_property
    def weights(self) -> Path | None:
        return weights_folder(self.recipe.model, self.config) if self.weights_digest else None

    @functools.cached_property
    def needs_its_initial_weights(self) -> bool:
        """Whether the run reads its initial weights at every restart too, for frozen weights or to score with them."""
        scores_with_them = not self.source.is_known_ahead or bool(self.scorer and self.scorer.needs_the_initial_weights)
        scores_with_them |= self.objective.estimates_kl
        return scores_with_them or any(spec.is_frozen for spec in self.config.parameters.values())

    def input_folder(self, key: str) -> Path:
        """Return the local folder of the model or adapter that this recipe key names, and fetch it if need be."""
        if key in (INITIAL_WEIGHTS, INITIAL_ADAPTER):
            folder = self.weights if key == INITIAL_WEIGHTS else self.adapter
        else:
            folder = self.scorer.input_folders[key] if self.scorer else None
        assert folder is not None
        return folder

    def input_folders(self) -> dict[str, Path]:
        """Return the local folders of all weights that the ranks may read, by the recipe keys that name them."""
        keys = (named.key for named in named_inputs(self.recipe) if named.content != "tokenizer")
        return {key: self.input_folder(key) for key in keys}

    def replanned(self, recipe: Recipe, corpora: Sequence[Corpus] | None, anchor: Standing | None) -> PreparedRun:
        """Return this run planned for a recipe with other phases, without reading any source again.

        `corpora` are those of the new recipe's sources, if they differ.
        """
        data = self.data
        if recipe == self.recipe and anchor == data.anchor:
            return replace(self, recipe=recipe)
        planner = data.planner.with_recipe(recipe, corpora or data.corpora)
        planned = plan_data(recipe, data.root, data.codec, planner, anchor)
        return replace(self, recipe=recipe, data=replace(planned, last_step=data.last_step))

    def tokenizer_files(self) -> dict[str, bytes]:
        codec = self.data.codec
        folder = tokenizer_folder(self.recipe.model)
        corpora = self.data.corpora
        if not (folder or self.recipe.data.chat_template or self.source.may_hold_conversations(corpora)):
            codec = replace(codec, template=None)  # it never saw a conversation, so it is to continue text
        return tokenizer_files(codec, folder, CorpusSource().end_tokens(codec, corpora))

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """The values that decide the run's result and that no phase can change, by recipe key."""
        values = {
            **stated_identity(self.recipe, self.config, self.objective),
            "model.source": self.weights_digest,
            "model.add_tokens": self.data.codec.added_tokens or None,
            "model.reset_tokens": self.recipe.model.reset_tokens or None,
            **({"model.trainable_token_ids": self.config.kept_tokens} if self.config.kept_tokens else {}),
            "lora.source": adapter_digest(self.adapter) if self.adapter else None,
            **(self.scorer.input_digests if self.scorer else {}),
            **({"model.processor": images.files.identity} if (images := self.data.codec.images) else {}),
            **self.data.identity,
            "data.sources": self.data.digests,
        }
        return json.loads(json.dumps(values))  # as it will be read back

    def about(self, precision: str, iteration: int) -> About:
        """Return what the checkpoint of this iteration records about its run."""
        data = self.data
        codec = self.data.codec
        ids = {
            f"{name}_id": codec.tokenizer.token_to_id(codec.specials[name]) if name in codec.specials else None
            for name in ("bos_token", "eos_token")
        }
        history = {
            "recipe": self.recipe.model_dump(mode="json", exclude_none=True),
            "lengths": list(data.lengths.items()),
            "standing": data.plan.phase(iteration).standing(iteration),
            "anchor": data.anchor,
        }
        longest = max(each.data.seq_len for start, each in data.planner.recipes.items() if start <= iteration)
        about: About = {
            "config": self.config_at(iteration).to_hf(),
            "changes": {key: getattr(self.config, key) for key in _CHANGES_TO_THE_CONFIG},
            "token_ids": ids,
            "precision": precision,
            "identity": self.identity | {"data.seq_len": longest},
            "history": json.loads(json.dumps(history)),
            "reading_version": reading_version(codec),
            "selection_version": self.recipe.data.selection_version or SELECTION_VERSION,
        }
        if self.config.implementation != "native":
            about["implementation"] = self.config.implementation
        about["changes"] |= {key: value for key in _LORA_SETTINGS if (value := getattr(self.config, key))}
        if self.multimodal:
            about["multimodal"] = self.multimodal
        return about


def stated_identity(recipe: Recipe, config: ModelConfig, objective: ObjectiveCode) -> dict[str, Any]:
    """Return the part of a run's identity that needs neither its data nor its weights."""
    values = {
        "seed": recipe.seed,
        **{f"model.config.{key}": value for key, value in config.to_hf().items()},
        **({"model.implementation": config.implementation} if config.implementation != "native" else {}),
        **({"model.code": recipe.model.code} if recipe.model.code else {}),
        **({"model.quantize": config.quantization.name} if config.quantization else {}),
        **({"model.vision": config.vision.trains} if config.vision else {}),
        "lora.alpha": f"{config.lora_scale} times the rank" if recipe.lora else None,
        **({"lora.dropout": config.lora_dropout} if config.lora_dropout else {}),
        "moe.balance": None if config.balance == "none" else config.balance,
        **({"optim.kind": recipe.optim.kind} if recipe.optim.kind != "adamw" else {}),
        **{f"optim.options.{key}": value for key, value in recipe.optim.options.items()},
        **({"objective.fields": objective.fields} if objective.fields else {}),
        "objective.kind": None if objective.kind == "lm" else objective.kind,
        **{f"objective.{key}": value for key, value in objective.arguments.items()},
        **({f"rollouts.{key}": value for key, value in recipe.rollouts.deciding.items()} if recipe.rollouts else {}),
        **_code_digests(recipe, objective),
    }
    return json.loads(json.dumps(values))


def _code_digests(recipe: Recipe, objective: ObjectiveCode) -> dict[str, str]:
    code = recipe.model.code
    model = code and code_digest(code, import_model_code(code, recipe.model.code_path))
    digests = {"objective.kind": objective.digest, "optim.kind": optimizer_digest(recipe.optim), "model.code": model}
    return {f"{CODE_OF}{key}": digest for key, digest in digests.items() if digest}


def prepare_with_bar(
    recipe: Recipe, config: ModelConfig, log: Log, tokenizing: Tokenizing | None, objective: ObjectiveCode
) -> PreparedData:
    def progress(name: str, done: int, total: int) -> None:
        log.bar(f"tokenising {name}", done, total)

    vocab_size = config.initial_vocab_size or config.vocab_size
    limit = prefix_limit_of(recipe, config)
    data = prepare_data(recipe, vocab_size, tokenizing, progress, objective.pairs, objective.fields, limit)
    log.end_bar()
    return data
