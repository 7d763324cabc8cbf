"""Everything that can be checked and worked out before a worker starts."""

from __future__ import annotations

import json
import pkgutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from packtrain.checkpoint.store import Checkpoint
from packtrain.data.corpus import READING_VERSION, Tokenizing
from packtrain.data.prepare import PreparedData, prepare_data
from packtrain.data.tokenizer import tokenizer_files
from packtrain.errors import InputError
from packtrain.layout.memory import BYTES_PER_VALUE, micro_size
from packtrain.layout.ranks import Layout, check_layout
from packtrain.metrics.log import Log
from packtrain.node.messages import LANGUAGE_MODELLING, TRAIN, Launch
from packtrain.recipe.model_files import model_config, tokenizer_folder, weights_folder
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig
from packtrain_models.hf_folder import weight_files
from packtrain_models.parameters import ParameterTable

_DESCRIPTIONS = {
    "data.sources": "the documents, the tokenizer or the chat template differ",
    "model.source": "the initial weights differ",
}
_ALWAYS_READ = (
    "text", "content", "input_ids", "tokens", "token_ids", "messages", "conversations", "conversation", "prompt",
    "completion", "response", "instruction", "output",
)  # fmt: skip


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
        cls, recipe: Recipe, log: Log, tokenizing: Tokenizing | None = None, objective: str = LANGUAGE_MODELLING
    ) -> PreparedRun:
        """`objective` names a class, as `package.module:Class`."""
        config = model_config(recipe.model)
        if objective != LANGUAGE_MODELLING:  # which changes no parameter, and would cost the driver torch's import
            config = config.with_parameters(pkgutil.resolve_name(objective)().parameters(config))
        check_layout(recipe.parallel, config)
        data = prepare_with_bar(recipe, config, log, tokenizing)
        config = config.with_new_tokens(data.codec.new_ids)
        return cls(recipe, config, weights_folder(recipe.model, config), data, objective=objective)

    def launch(self, layout: Layout, device: str, precision: str, memory: int, nodes: int = 1, **more: Any) -> Launch:
        """`memory`: the bytes that a rank can have. `more`: the further fields of a Launch."""
        micro = micro_size(self.recipe, self.config, layout, device, BYTES_PER_VALUE[precision], memory, nodes)
        recipe = Recipe.model_validate(self.recipe.model_dump())  # without any in-memory dataset: ranks read the cache
        launch = Launch(recipe, self.config, self.data.plan, self.data.iterations, layout, micro, device, precision)
        return replace(replace(launch, entry=self.entry, objective=self.objective), **more)

    def tokenizer_files(self) -> dict[str, bytes]:
        codec = self.data.codec
        folder, descriptions = tokenizer_folder(self.recipe.model), [each.description for each in self.data.corpora]
        if not (folder or self.recipe.data.chat_template) and all(each["format"] != "chat" for each in descriptions):
            codec = replace(codec, template=None)  # it never saw a conversation, so it is to continue text
        return tokenizer_files(codec, folder, sorted({end for each in descriptions for end in each["end_tokens"]}))

    def identity(self) -> dict[str, Any]:
        """What decides the result, by recipe key."""
        recipe = self.recipe
        values = {
            "seed": recipe.seed,
            "model.source": _weights_digest(self.weights) if self.weights else None,
            **{f"model.config.{key}": value for key, value in self.config.to_hf().items()},
            "model.add_tokens": self.data.codec.added_tokens or None,
            **self.data.identity,
            "batch.global_size": recipe.batch.global_size,
            **{f"optim.{key}": value for key, value in recipe.optim.model_dump().items()},
        }
        return json.loads(json.dumps(values))  # as it will be read back

    def about(self, precision: str) -> dict[str, Any]:
        """What a checkpoint says of its run."""
        codec = self.data.codec
        ids = {
            f"{name}_id": codec.tokenizer.token_to_id(codec.specials[name]) if name in codec.specials else None
            for name in ("bos_token", "eos_token")
        }
        described = {"config": self.config.to_hf(), "token_ids": ids, "precision": precision}
        return described | {"identity": self.identity(), "reading_version": READING_VERSION}

    def _read_differently(self) -> str:
        """What this release makes of the sources that reading version 1 did not."""
        found = (
            each for corpus in self.data.corpora for key in ("used_fields", "notes") for each in corpus.description[key]
        )
        names = sorted({name for name in found if name.casefold() not in _ALWAYS_READ})
        listed = ", ".join(names) or "the context that each answer is trained after"
        return f", or an earlier Packtrain read them differently, without: {listed}"

    def changes_since(self, checkpoint: Checkpoint, accepted: bool) -> list[str]:
        """How this job's result would differ from the checkpoint's run. Refuses that unless it is `accepted`."""
        before, now = checkpoint.about["identity"], self.identity()
        descriptions = dict(_DESCRIPTIONS)
        if checkpoint.about.get("reading_version", 1) < READING_VERSION:
            descriptions["data.sources"] += self._read_differently()
        changes = [
            f"{key}: " + descriptions.get(key, f"{before.get(key)} before, {now.get(key)} now")
            for key in {**before, **now}
            if before.get(key) != now.get(key)
        ]
        listed = f"{self.recipe.run.dir} was trained with another recipe ({'; '.join(changes)})"
        if _saved_tensors(checkpoint.parameters) != _saved_tensors(self.config.parameters):
            raise InputError(f"{listed}, and its tensors do not fit this model. Undo the change, or change run.dir")
        if changes and not accepted:
            raise InputError(f"{listed}. Undo the change, change run.dir, or continue anyway with --accept-changes")
        return changes


def _saved_tensors(table: ParameterTable) -> dict[str, object]:
    return {name: (spec.shape, spec.kinds) for name, spec in table.items()}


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
