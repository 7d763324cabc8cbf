"""Finding the recipe's objective, and carrying the user's own to the ranks. The built-in ones cost no torch here."""

from __future__ import annotations

import pickle
import pkgutil
import re
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from packtrain.errors import InputError
from packtrain.metrics.fields import FIELDS
from packtrain.plugins.imports import code_digest
from packtrain.plugins.user_code import Modules, loading
from packtrain.recipe.learning import DEFAULT_TOP_K, ObjectiveSection

_CLASSES = {
    "lm": "packtrain.trainer.objectives.objective:LanguageModelling",
    "dpo": "packtrain.trainer.objectives.dpo:DPO",
    "distill": "packtrain.trainer.objectives.distill:Distill",
    "policy": "packtrain.trainer.objectives.policy:Policy",
}
REFERENCE = "reference_logprobs"  # the field with each token's log-probability under the run's initial model
MOST_FIELDS = 32


@dataclass(frozen=True)
class ObjectiveCode:
    kind: str = "lm"
    arguments: dict[str, Any] = field(default_factory=dict)
    pairs: bool = False
    needs_reference: bool = False
    pickled: bytes | None = None  # the user's class: by name, or with its code if a script or a notebook defines it
    modules: Modules = field(default_factory=Modules)
    fields: tuple[str, ...] = ()  # the numbers that it reads from each record
    digest: str | None = None  # of the user's code

    @property
    def temperature(self) -> float:
        """That of the log-probabilities which it is given."""
        return self.arguments["temperature"] if self.kind == "policy" else 1.0

    def create(self, section: ObjectiveSection | None = None) -> Any:
        """`section` is that of a phase, which may have changed the weights of a built-in objective's terms."""
        if self.pickled is None:
            weights = section.model_dump(include={"z_loss", "lm_weight"}, exclude_defaults=True) if section else {}
            return pkgutil.resolve_name(_CLASSES[self.kind])(**self.arguments, **weights)
        with self.modules.importable():
            return pickle.loads(self.pickled)(**self.arguments)


def load_objective(section: ObjectiveSection) -> ObjectiveCode:
    if section.kind == "lm":
        return ObjectiveCode()
    if section.kind == "dpo":
        return ObjectiveCode("dpo", {"beta": section.beta or 0.1}, pairs=True, needs_reference=True)
    if section.kind == "distill":
        return ObjectiveCode(
            "distill", {"temperature": section.temperature or 1.0, "top_k": section.top_k or DEFAULT_TOP_K}
        )
    if section.kind == "policy":
        settings = {"clip": section.clip or (0.2, 0.2), "beta": section.beta or 0.0}
        fields = ("advantages", "logprobs", *([REFERENCE] if section.beta else []))
        return ObjectiveCode("policy", settings | {"temperature": section.temperature or 1.0}, fields=fields)
    arguments = section.options | ({} if section.beta is None else {"beta": section.beta})
    with loading("objective.kind", section.kind, section.path):
        found = pkgutil.resolve_name(section.kind)
        objective = found(**arguments)
        pickled = cloudpickle.dumps(found)
    _check(section.kind, objective)
    pairs = getattr(objective, "data", "") == "pairs"
    needs_reference = getattr(objective, "needs_reference", False)
    modules = Modules.around(section.kind, section.path)
    fields = tuple(getattr(objective, "fields", ()))
    digest = code_digest(section.kind, section.path, found)
    return ObjectiveCode(section.kind, arguments, pairs, bool(needs_reference), pickled, modules, fields, digest)


def _check(kind: str, objective: Any) -> None:
    metrics = getattr(objective, "metrics", ())
    data = getattr(objective, "data", "documents")
    if not callable(objective):
        raise InputError(f"objective.kind {kind} has no __call__(self, outputs); see packtrain.Objective")
    if data not in ("documents", "pairs"):
        raise InputError(f'objective.kind {kind} has data = {data!r}; use "documents" or "pairs"')
    if getattr(objective, "needs_reference", False) and data != "pairs":
        raise InputError(f'objective.kind {kind} has needs_reference, which scores pairs; add data = "pairs"')
    fields = getattr(objective, "fields", ())
    if not isinstance(fields, list | tuple) or not all(isinstance(each, str) and each.strip() for each in fields):
        raise InputError(f"objective.kind {kind}: fields must be a tuple of names, and is {fields!r}")
    if len({each.strip().casefold() for each in fields}) != len(fields) or len(fields) > MOST_FIELDS:
        raise InputError(f"objective.kind {kind}: fields may have up to {MOST_FIELDS} names, each of them once")
    if not isinstance(metrics, list | tuple):
        raise InputError(f"objective.kind {kind}: metrics must be a tuple of names, and is {metrics!r}")
    for name in metrics:
        if not isinstance(name, str) or name in FIELDS or not re.fullmatch(r"(?!validation_)\w+", name):
            raise InputError(f"objective.kind {kind}: the metric {name!r} is no word, or is in every record; rename it")
