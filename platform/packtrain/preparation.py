"""Everything that can be checked and worked out before a worker starts."""

from __future__ import annotations

import functools
import json
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from packtrain.data.corpus import READING_VERSION, Corpus, Tokenizing
from packtrain.data.plan import Standing
from packtrain.data.prepare import PreparedData, plan_data, prepare_data
from packtrain.data.tokenizer import tokenizer_files
from packtrain.layout.memory import BYTES_PER_VALUE, micro_size
from packtrain.layout.ranks import Layout, check_layout
from packtrain.metrics.log import Log
from packtrain.model_files import model_config, tokenizer_folder, weights_folder
from packtrain.node.messages import LANGUAGE_MODELLING, TRAIN, Launch
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig
from packtrain_models.hf_folder import weight_files


@dataclass(frozen=True)
class PreparedRun:
    recipe: Recipe
    config: ModelConfig
    weights: Path | None
    data: PreparedData
    entry: str = TRAIN  # the function that each rank runs
    objective: str = LANGUAGE_MODELLING

    @classmethod
    def prepare(
        cls,
        recipe: Recipe,
        log: Log,
        tokenizing: Tokenizing | None = None,
        objective: str = LANGUAGE_MODELLING,
        with_weights: bool = True,
    ) -> PreparedRun:
        """`objective` names a class, as `package.module:Class`."""
        config = model_config(recipe.model)
        if objective != LANGUAGE_MODELLING:  # which changes no parameter, and would cost the driver torch's import
            config = config.with_parameters(pkgutil.resolve_name(objective)().parameters(config))
        check_layout(recipe.parallel, config)
        data = prepare_with_bar(recipe, config, log, tokenizing)
        config = config.with_new_tokens(data.codec.new_ids)
        weights = weights_folder(recipe.model, config) if with_weights else None
        return cls(recipe, config, weights, data, objective=objective)

    def replanned(self, recipe: Recipe, corpora: Sequence[Corpus] | None, anchor: Standing | None) -> PreparedRun:
        """With other phases, reading no source again. `corpora` are those of its sources, if they differ."""
        data = self.data
        if recipe == self.recipe and anchor == data.anchor:
            return self
        planner = data.planner.with_recipe(recipe, corpora or data.corpora)
        return replace(self, recipe=recipe, data=plan_data(recipe, data.root, data.codec, planner, anchor))

    def launch(self, layout: Layout, device: str, precision: str, memory: int, nodes: int = 1, **more: Any) -> Launch:
        """`memory`: the bytes that a rank can have. `more`: the further fields of a Launch."""
        recipe = Recipe.model_validate(self.recipe.model_dump())  # without any in-memory dataset: ranks read the cache
        width, plan = BYTES_PER_VALUE[precision], self.data.plan
        micro = {
            phase.start: micro_size(recipe.at(phase.start), self.config, layout, device, width, memory, nodes)
            for phase in plan.phases
        }
        launch = Launch(recipe, self.config, plan, self.data.iterations, layout, micro, device, precision)
        return replace(replace(launch, entry=self.entry, objective=self.objective), **more)

    def tokenizer_files(self) -> dict[str, bytes]:
        codec = self.data.codec
        folder, descriptions = tokenizer_folder(self.recipe.model), [each.description for each in self.data.corpora]
        if not (folder or self.recipe.data.chat_template) and all(each["format"] != "chat" for each in descriptions):
            codec = replace(codec, template=None)  # it never saw a conversation, so it is to continue text
        return tokenizer_files(codec, folder, sorted({end for each in descriptions for end in each["end_tokens"]}))

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """What decides the result and no phase can change, by recipe key."""
        values = {
            "seed": self.recipe.seed,
            "model.source": _weights_digest(self.weights) if self.weights else None,
            **{f"model.config.{key}": value for key, value in self.config.to_hf().items()},
            "model.add_tokens": self.data.codec.added_tokens or None,
            **self.data.identity,
            "data.sources": self.data.digests,
        }
        return json.loads(json.dumps(values))  # as it will be read back

    def about(self, precision: str, iteration: int) -> dict[str, Any]:
        """What the checkpoint of this iteration says of its run."""
        data, codec = self.data, self.data.codec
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
        return {
            "config": self.config.to_hf(),
            "token_ids": ids,
            "precision": precision,
            "identity": self.identity | {"data.seq_len": longest},
            "history": json.loads(json.dumps(history)),
            "reading_version": READING_VERSION,
        }


def prepare_with_bar(recipe: Recipe, config: ModelConfig, log: Log, tokenizing: Tokenizing | None) -> PreparedData:
    data = prepare_data(recipe, config.vocab_size, tokenizing, lambda name, *at: log.bar(f"tokenising {name}", *at))
    log.end_bar()
    return data


def _weights_digest(folder: Path) -> str:
    """Of 64 blocks spread over each file: two trained models differ nearly everywhere."""
    digest = xxhash.xxh3_64()
    for path in (folder / name for name in weight_files(folder)):
        with path.open("rb") as file:
            for block in range(64):
                file.seek(path.stat().st_size * block // 64)
                digest.update(file.read(1 << 14))
    return digest.hexdigest()
