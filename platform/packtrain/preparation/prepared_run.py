"""A recipe with its model's table and its tokenised data, from which each start of the ranks is described."""

from __future__ import annotations

import functools
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packtrain.checkpoint.about import CODE_OF, About
from packtrain.checkpoint.state import SavedState
from packtrain.data.cache.corpus import Corpus, reading_version
from packtrain.data.cache.files import key_of
from packtrain.data.cache.reading import Tokenizing
from packtrain.data.documents.chat import ChatRenderer
from packtrain.data.documents.tokenizer_files import tokenizer_files
from packtrain.data.order.plan import Standing
from packtrain.data.prepare import PreparedData, plan_data, prepare_data
from packtrain.data.tasks.questions import Questions
from packtrain.errors import InputError
from packtrain.layout.memory import BYTES_PER_VALUE, micro_size, most_deferred
from packtrain.layout.ranks import Layout, check_layouts
from packtrain.layout.teacher import check_beside_the_student, teacher_bytes
from packtrain.metrics.log import Log
from packtrain.model.files import (
    adapter_digest,
    adapter_folder,
    multimodal_config,
    tokenizer_folder,
    weights_digest,
    weights_folder,
)
from packtrain.model.teacher import Teacher
from packtrain.model.trained import check_later_models, trained_config
from packtrain.node.messages import TRAIN, Launch
from packtrain.plugins.imports import code_digest
from packtrain.plugins.objectives import ObjectiveCode, load_objective
from packtrain.plugins.optimizers import AdamW, Optimizer, with_slots_of
from packtrain.plugins.own_optimizer import load_optimizer, optimizer_digest
from packtrain.plugins.user_code import import_model_code
from packtrain.preparation.balance import check_balance
from packtrain.preparation.distilling import check_teacher, distilling
from packtrain.preparation.initial_weights import (
    check_base,
    refuse_quantising_a_merge,
    refuse_rounding_a_merge,
    tokens_it_cannot_say,
)
from packtrain.preparation.questions import read_questions
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig
from packtrain_models.parameters import ADAMW_SLOTS, ParameterTable

_OF_THE_INITIAL_MODEL = ("seed", "model.", "lora.", f"{CODE_OF}model.")
_CHANGES_TO_THE_CONFIG = ("new_tokens", "kept_tokens", "initial_vocab_size", "lora_scale", "other_lora_scales")


@dataclass(frozen=True)
class PreparedRun:
    recipe: Recipe
    config: ModelConfig
    weights_digest: str | None  # None for random initial weights, and where only the data is looked at
    data: PreparedData
    entry: str = TRAIN  # the function that each rank runs
    objective: ObjectiveCode = field(default_factory=ObjectiveCode)
    adapter: Path | None = None
    optimizer: Optimizer = field(default_factory=AdamW)
    multimodal: dict[str, Any] | None = None  # the source's config, if the model is a part of it
    teacher: Teacher | None = None  # None also where only the data is looked at
    questions: Questions = field(default_factory=Questions)
    fetched_weights: Path | None = None  # the initial weights, if this start has had to look at them
    serves_a_loop: bool = False  # whether the ranks wait for the calls of a Trainer, and so never end by themselves

    @classmethod
    def prepare(
        cls,
        recipe: Recipe,
        log: Log,
        tokenizing: Tokenizing | None = None,
        with_weights: bool = True,
        known: str | None = None,
        trains: bool = True,
    ) -> PreparedRun:
        """`known` is the digest of the initial weights, which spares a run that continues the fetching of them.

        `trains` is false where the model is only to be scored.
        """
        objective = load_objective(recipe.objective)
        config = trained_config(recipe, objective=objective)
        check_layouts(recipe, config)
        check_later_models(recipe, config, objective)
        if with_weights and trains:
            check_balance(recipe, config)
        if with_weights:
            if config.quantization and (missing := config.quantization.missing_library()):
                raise InputError(missing)
            if (teacher := Teacher.of(recipe, config)) and recipe.is_a_loop:
                check_beside_the_student(recipe, teacher.config)
        data = prepare_with_bar(recipe, config, log, tokenizing, objective)
        config = trained_config(recipe, data.codec.new_ids, objective)
        prepared = cls(recipe, config, known, data, objective=objective, adapter=adapter_folder(recipe.lora))
        prepared = replace(prepared, multimodal=multimodal_config(recipe.model), optimizer=load_optimizer(recipe.optim))
        if with_weights:
            prepared = replace(prepared, teacher=Teacher.of(recipe, config), questions=prepared._read_questions())
        if prepared.teacher:
            check_teacher(prepared.teacher, data.codec, data.root, data.all_corpora)
        if with_weights and (prepared.needs_its_initial_weights or not known):
            folder = weights_folder(recipe.model, config)
            if folder:
                check_base(recipe, config, folder)
            if folder and trains:
                refuse_quantising_a_merge(recipe, config, folder)
                prepared = replace(prepared._able_to_stop(folder), fetched_weights=folder)
            known = weights_digest(folder, prepared.needs_its_initial_weights) if folder else None
        return replace(prepared, weights_digest=known)

    def _able_to_stop(self, folder: Path) -> PreparedRun:
        """Train the row of each end token that the model could otherwise never learn to say."""
        codec = self.data.codec
        ends = ChatRenderer(codec).end_tokens if self.recipe.is_a_loop and codec.template else self.end_tokens
        if not (stuck := tokens_it_cannot_say(self.config, folder, codec, ends)):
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

    def with_optimizer(self, optimizer: Optimizer) -> PreparedRun:
        return replace(self, optimizer=optimizer, config=with_slots_of(optimizer, self.config))

    def with_muon_where_it_was(self, stored: ParameterTable) -> PreparedRun:
        """Keep AdamW for each tensor that has AdamW's state in a checkpoint of a run with Muon.

        Earlier releases left the experts of DBRX, of JetMoE and in a `ModuleList` to AdamW.
        """
        if self.recipe.optim.kind != "muon" or not any(spec.by_matrix for spec in stored.values()):
            return self
        kept = {
            name: replace(spec, slots=stored[name].slots, by_matrix=False)
            for name, spec in self.config.parameters.items()
            if spec.by_matrix and name in stored and stored[name].slots == ADAMW_SLOTS
        }
        return replace(self, config=self.config.with_changes(kept)) if kept else self

    def config_at(self, iteration: int) -> ModelConfig:
        """With the RoPE settings that hold then. `config` has those of the first iteration."""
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
        """The first iteration after this one that needs other ranks."""
        return next((start for start in self.recipe.restarts if iteration < start <= self.data.iterations), None)

    @functools.cached_property
    def weights(self) -> Path | None:
        return weights_folder(self.recipe.model, self.config) if self.weights_digest else None

    @functools.cached_property
    def needs_its_initial_weights(self) -> bool:
        """Whether the run reads them at every restart too, for frozen weights or to score with them."""
        scores_with_them = self.objective.needs_reference or self.recipe.is_a_loop
        return scores_with_them or any(spec.is_frozen for spec in self.config.parameters.values())

    def replanned(self, recipe: Recipe, corpora: Sequence[Corpus] | None, anchor: Standing | None) -> PreparedRun:
        """With other phases, reading no source again. `corpora` are those of its sources, if they differ."""
        data = self.data
        if recipe == self.recipe and anchor == data.anchor:
            return replace(self, recipe=recipe)
        planner = data.planner.with_recipe(recipe, corpora or data.corpora)
        planned = plan_data(recipe, data.root, data.codec, planner, anchor)
        return replace(self, recipe=recipe, data=replace(planned, stored_steps=data.stored_steps))

    def launch(
        self,
        layout: Layout,
        device: str,
        precision: str,
        memory: int,
        nodes: int = 1,
        kept: Mapping[int, int] = {},
        restore: SavedState | None = None,
        within: int | None = None,
        capability: int | None = None,
        **more: Any,
    ) -> Launch:
        """`memory`: the bytes that a rank can have. `kept`: what an exact run has made of `batch.micro_size: auto`.

        `within`: an iteration that has this layout, by default the next. After a fault, the ranks may have to start
        again just to save the last one before a phase. `more`: the further fields of a Launch.
        `capability` is the oldest GPU's major compute capability.
        """
        first = within or (restore.progress.iteration + 1 if restore else 1)
        # Without any in-memory dataset: the ranks read the cache.
        recipe = Recipe.model_validate(self.recipe.with_layout_of(first).model_dump())
        config = self.config_at(first)
        restart = self.next_restart(first)
        began = max((start for start in self.recipe.restarts if start <= first), default=1)
        width = BYTES_PER_VALUE[precision]
        if self.fetched_weights and not restore:
            refuse_rounding_a_merge(self.recipe, config, self.fetched_weights, precision)
        if self.teacher and recipe.is_a_loop:  # it stays on the ranks, beside the student
            room = memory - teacher_bytes(recipe.at(first), self.teacher.config, layout, device, width, capability)
        else:
            room = memory
        plan = self.data.plan
        starts = {plan.phase(first).start, *(each.start for each in plan.phases if each.start >= began)}
        micro = {
            start: micro_size(recipe.at(start), config, layout, device, width, room, nodes, capability=capability)
            for start in sorted(starts)
            if not restart or start < restart
        }
        for start in micro if recipe.train.exact else ():
            if start in kept and recipe.at(start).batch.micro_size == "auto":
                micro[start] = kept[start]
        deferred = {
            start: most_deferred(recipe.at(start), config, layout, size, device, width, room, capability=capability)
            for start, size in micro.items()
        }
        launch = Launch(recipe, config, plan, self.data.iterations, layout, micro, device, precision, restore)
        launch = replace(
            launch, most_deferred=deferred, restart=restart, serves_a_loop=self.serves_a_loop, capability=capability
        )
        initial = {key: value for key, value in self.identity.items() if key.startswith(_OF_THE_INITIAL_MODEL)}
        if not recipe.model.reset_tokens:  # so that the scores that an earlier release stored are found
            del initial["model.reset_tokens"]
        if config is not self.config:
            initial["the config of the phase"] = config.written
        if recipe.train.exact:
            initial["exact"] = layout.tensor, layout.pipeline, launch.token_multiple, device, precision
            initial |= {"exact at the expert size": layout.expert} if layout.expert > 1 else {}
            initial |= {"exact at the context size": layout.context} if layout.context > 1 else {}
        launch = replace(
            launch,
            entry=self.entry,
            objective=self.objective,
            optimizer=self.optimizer,
            reference_key=key_of(sorted(initial.items())),
            weights_key=self._weights_key if config.quantization else "",
        )
        launch = replace(launch, **more)
        return replace(
            launch,
            questions=self.questions,
            scored_on={phase.start: self._scored_on(phase.start) for phase in plan.phases},
            distilling=distilling(self.teacher, launch, memory) if self.teacher else None,
        )

    def _scored_on(self, iteration: int) -> str:
        """Hash what decides the figure that ranks the checkpoints. A branch ranks its own, apart from its parent's."""
        recipe = self.recipe.at(iteration)
        planner = self.data.planner
        if best_by := recipe.checkpoint.best_by:
            name = best_by.partition(".")[0]
            return key_of([task.digest for task in self.questions.tasks if task.name == name], recipe.run.parent)
        corpora = planner.training[: len(recipe.data.sources)] if planner.held_out else planner.apart
        digests = sorted(corpus.description["digest"] for corpus in corpora)
        packings = planner.validation(recipe)
        lost = [sum(planner.counts[each.key][key] for each in packings) for key in ("truncated", "dropped")]
        how = planner.held_out, recipe.train.validate_samples, lost, self.objective.kind
        return key_of(digests, how, recipe.run.parent)

    @property
    def _weights_key(self) -> str:
        """Runs from the same stored weights share it, whatever their seeds."""
        made_from = self.weights_digest or self.recipe.seed, self.config.written, self.config.implementation
        return key_of(made_from, self.identity["lora.source"])

    def tokenizer_files(self) -> dict[str, bytes]:
        codec = self.data.codec
        folder = tokenizer_folder(self.recipe.model)
        descriptions = [each.description for each in self.data.corpora]
        if not (folder or self.recipe.data.chat_template or self.recipe.is_a_loop) and all(
            each["format"] not in ("chat", "pairs") for each in descriptions
        ):
            codec = replace(codec, template=None)  # it never saw a conversation, so it is to continue text
        return tokenizer_files(codec, folder, self.end_tokens)

    @property
    def end_tokens(self) -> list[int]:
        """The special ones that the data's answers end with."""
        return sorted({end for corpus in self.data.corpora for end in corpus.description["end_tokens"]})

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """What decides the result and no phase can change, by recipe key."""
        values = {
            **stated_identity(self.recipe, self.config, self.objective),
            "model.source": self.weights_digest,
            "model.add_tokens": self.data.codec.added_tokens or None,
            "model.reset_tokens": self.recipe.model.reset_tokens or None,
            **({"model.trainable_token_ids": self.config.kept_tokens} if self.config.kept_tokens else {}),
            "lora.source": adapter_digest(self.adapter) if self.adapter else None,
            **({"objective.teacher": self.teacher.digest} if self.teacher else {}),
            **self.data.identity,
            "data.sources": self.data.digests,
        }
        return json.loads(json.dumps(values))  # as it will be read back

    def about(self, precision: str, iteration: int) -> About:
        """What the checkpoint of this iteration says of its run."""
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
        }
        if self.config.implementation != "native":
            about["implementation"] = self.config.implementation
        if self.multimodal:
            about["multimodal"] = self.multimodal
        return about


def stated_identity(recipe: Recipe, config: ModelConfig, objective: ObjectiveCode) -> dict[str, Any]:
    """The part of a run's identity that needs neither its data nor its weights."""
    values = {
        "seed": recipe.seed,
        **{f"model.config.{key}": value for key, value in config.to_hf().items()},
        **({"model.implementation": config.implementation} if config.implementation != "native" else {}),
        **({"model.code": recipe.model.code} if recipe.model.code else {}),
        **({"model.quantize": config.quantization.name} if config.quantization else {}),
        "lora.alpha": f"{config.lora_scale} times the rank" if recipe.lora else None,
        "moe.balance": None if config.balance == "none" else config.balance,
        **({"optim.kind": recipe.optim.kind} if recipe.optim.kind != "adamw" else {}),
        **{f"optim.options.{key}": value for key, value in recipe.optim.options.items()},
        **({"objective.fields": objective.fields} if objective.fields else {}),
        "objective.kind": None if objective.kind == "lm" else objective.kind,
        **{f"objective.{key}": value for key, value in objective.arguments.items()},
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
    data = prepare_data(recipe, vocab_size, tokenizing, progress, objective.pairs, objective.fields)
    log.end_bar()
    return data
