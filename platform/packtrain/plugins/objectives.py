"""Finding the recipe's objective and what it declares, and carrying a user's class to the ranks.

The declarations of the built-in objectives are also stated here, so that the driver need not import torch for them.
"""

from __future__ import annotations

import pickle
import pkgutil
import re
from dataclasses import dataclass, field
from typing import Any, Literal

import cloudpickle

from packtrain.errors import InputError
from packtrain.metrics.fields import FIELDS
from packtrain.plugins.imports import code_digest
from packtrain.plugins.user_code import Modules, loading
from packtrain.recipe.learning import DEFAULT_TOP_K, ObjectiveSection

_BUILT_IN_CLASSES = {
    "lm": "packtrain.trainer.objectives.language_modelling:LanguageModelling",
    "dpo": "packtrain.trainer.objectives.dpo:DPO",
    "simpo": "packtrain.trainer.objectives.simpo:SimPO",
    "orpo": "packtrain.trainer.objectives.orpo:ORPO",
    "kto": "packtrain.trainer.objectives.kto:KTO",
    "reward": "packtrain.trainer.objectives.reward:Reward",
    "distill": "packtrain.trainer.objectives.distill:Distill",
    "policy": "packtrain.trainer.objectives.policy:Policy",
}
REFERENCE = "reference_logprobs"  # the field with the log-probability of each token under the objective's scorer
DESIRABLE = "is_desirable"  # the field that is 1 or 0, as the label of an unpaired answer says
MOST_FIELDS = 32
_MEANS_OF_SEQUENCES = ("grpo", "dr_grpo", "gspo")


@dataclass(frozen=True)
class Scorer:
    """A frozen model whose log-probabilities an objective reads. An objective declares it as its `scorer`.

    `model` is "initial" for the run's model before its first iteration, or "teacher" for the model that the recipe
    names in `objective.teacher`. Its logits are divided by `temperature`. The objective gets these results:

    - By default, `outputs.field("reference_logprobs")` has the log-probability of each trained token's target.
    - With `top_k`, `outputs.field("reference_top_ids")` has the ids of the k likeliest tokens at each trained position.
      `outputs.field("reference_top_logprobs")` has their log-probabilities, and then that of all other tokens together.
    - For preference pairs, each of `outputs.answers()` has the sum over the answer as its `reference_score`.
    """

    model: Literal["initial", "teacher"] = "initial"
    top_k: int = 0
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if self.model not in ("initial", "teacher"):
            raise ValueError(
                f'a Scorer\'s model is "initial" or "teacher", and not {self.model!r}; name a second model in the '
                "recipe's objective.teacher"
            )
        if not isinstance(self.top_k, int) or self.top_k < 0:
            raise ValueError(f"a Scorer's top_k is {self.top_k!r}; make it a whole number, or leave it out")
        if not isinstance(self.temperature, int | float) or not 0 < self.temperature < float("inf"):
            raise ValueError(f"a Scorer's temperature is {self.temperature!r}; make it a positive number")

    @property
    def is_stored_with_steps(self) -> bool:
        """This is true if a step that is not from the corpus is scored before it is trained, and stored with scores.

        That holds for the initial model's one number a token, which a replay then trains on as the run did. Other
        scores are too large to store, or depend on a model that a replay may change, so the ranks compute them anew.
        """
        return self.model == "initial" and not self.top_k


@dataclass(frozen=True)
class ObjectiveCode:
    """Carries an objective to the ranks: how to create it, and what it declares."""

    kind: str = "lm"
    arguments: dict[str, Any] = field(default_factory=dict)
    pairs: bool = False  # whether it trains on preference pairs
    fields: tuple[str, ...] = ()  # the names of the numbers that it reads from each record
    scorer: Scorer | None = None
    # Whether the scorer's field is among `fields`. Then a file's records must have it, and only the rows of a step
    # that lack it are scored.
    records_bring_scores: bool = False
    pickled: bytes | None = None  # the user's class: by name, or with its code if a script or a notebook defines it
    modules: Modules = field(default_factory=Modules)
    digest: str | None = None  # of the user's code
    trains_prompts: bool = False  # these two are as `packtrain.Objective` describes them
    estimates_kl: bool = False

    @property
    def is_built_in(self) -> bool:
        """This is false for a class that the user has written."""
        return self.pickled is None

    @property
    def weighs_sequences(self) -> bool:
        """This is true if a built-in objective's loss is a mean over sequences, and not over tokens or pairs."""
        return self.kind == "kto" or (self.kind == "policy" and self.arguments.get("loss") in _MEANS_OF_SEQUENCES)

    @property
    def temperature(self) -> float:
        """The rows' `logprobs` were sampled at this temperature."""
        return self.arguments["temperature"] if self.kind == "policy" else 1.0

    @property
    def step_fields(self) -> tuple[str, ...]:
        """A stored step must have the fields with these names for this objective."""
        has_scores = self.scorer and self.scorer.is_stored_with_steps and REFERENCE not in self.fields
        return (*self.fields, REFERENCE) if has_scores else self.fields

    def create(self, section: ObjectiveSection | None = None) -> Any:
        """Create the objective. `section` is that of a phase, which may change a built-in objective's weights."""
        if self.pickled is None:
            weights = section.model_dump(include={"z_loss", "lm_weight"}, exclude_defaults=True) if section else {}
            return pkgutil.resolve_name(_BUILT_IN_CLASSES[self.kind])(**self.arguments, **weights)
        with self.modules.importable():
            return pickle.loads(self.pickled)(**self.arguments)


def load_objective(section: ObjectiveSection) -> ObjectiveCode:
    """Return the recipe's objective. A user's class is imported and created once, so that its mistakes show early."""
    temperature = section.temperature or 1.0
    if section.kind == "lm":
        return ObjectiveCode()
    if section.kind in ("dpo", "simpo", "orpo", "kto", "reward"):
        return _preference_objective(section)
    if section.kind == "distill":
        arguments: dict[str, Any] = {"temperature": temperature, "top_k": section.top_k or DEFAULT_TOP_K}
        return ObjectiveCode("distill", arguments, scorer=Scorer("teacher", **arguments))
    if section.kind == "policy":
        arguments = {"clip": section.clip or (0.2, 0.2), "beta": section.beta or 0.0, "temperature": temperature}
        # The default loss adds no argument, since the arguments are a part of a stored run's identity.
        if section.loss not in (None, "dapo"):
            arguments |= section.model_dump(include={"loss", "max_tokens"}, exclude_none=True)
        fields = ("advantages", "logprobs", *([REFERENCE] if section.beta else []))
        scorer = Scorer(temperature=temperature) if section.beta else None
        return ObjectiveCode("policy", arguments, fields=fields, scorer=scorer, records_bring_scores=bool(scorer))
    return _load_a_users_class(section)


def _preference_objective(section: ObjectiveSection) -> ObjectiveCode:
    """Return an objective on pairs or labelled answers, with TRL's defaults.

    A setting that changes nothing adds no argument, since the arguments are a part of a stored run's identity.
    """
    kind = section.kind
    stated = {key: value for key, value in section if value and key not in ("kind", "path") and value != "sigmoid"}
    arguments = ({} if kind == "reward" else {"beta": 2.0 if kind == "simpo" else 0.1}) | stated
    if kind == "kto":
        return ObjectiveCode(kind, arguments, fields=(DESIRABLE,), scorer=Scorer(), estimates_kl=True)
    if kind == "simpo":
        arguments["gamma"] = 0.5 if section.gamma is None else section.gamma
    trains_prompts = kind == "orpo" and section.lm_loss_on != "answer"
    scorer = Scorer() if kind == "dpo" else None
    return ObjectiveCode(kind, arguments, pairs=True, scorer=scorer, trains_prompts=trains_prompts)


def _load_a_users_class(section: ObjectiveSection) -> ObjectiveCode:
    arguments = section.options | ({} if section.beta is None else {"beta": section.beta})
    with loading("objective.kind", section.kind, section.path):
        objective_class = pkgutil.resolve_name(section.kind)
        objective = objective_class(**arguments)
        pickled = cloudpickle.dumps(objective_class)
    _check_declarations(section.kind, objective)
    pairs = getattr(objective, "data", "") == "pairs"
    fields = tuple(getattr(objective, "fields", ()))
    fields += (DESIRABLE,) if getattr(objective, "data", "") == "labelled" and DESIRABLE not in fields else ()
    scorer = getattr(objective, "scorer", None) or (Scorer() if getattr(objective, "needs_reference", False) else None)
    _check_scorer(section, scorer, pairs, fields)
    records_bring_scores = REFERENCE in fields and not (pairs and scorer)
    return ObjectiveCode(
        section.kind,
        arguments,
        pairs,
        fields,
        scorer or (Scorer() if records_bring_scores else None),
        records_bring_scores,
        pickled,
        Modules.around(section.kind, section.path),
        code_digest(section.kind, section.path, objective_class),
        bool(getattr(objective, "trains_prompts", False)),
        bool(getattr(objective, "estimates_kl", False)),
    )


def _check_declarations(kind: str, objective: Any) -> None:
    metrics = getattr(objective, "metrics", ())
    data = getattr(objective, "data", "documents")
    if not callable(objective):
        raise InputError(f"objective.kind {kind} has no __call__(self, outputs); see packtrain.Objective")
    if data not in ("documents", "pairs", "labelled"):
        raise InputError(f'objective.kind {kind} has data = {data!r}; use "documents", "pairs" or "labelled"')
    if getattr(objective, "needs_reference", False) and data != "pairs":
        raise InputError(f'objective.kind {kind} has needs_reference, which scores pairs; add data = "pairs"')
    fields = getattr(objective, "fields", ())
    if getattr(objective, "trains_prompts", False) and (data != "pairs" or fields):
        raise InputError(f'objective.kind {kind} has trains_prompts, which needs data = "pairs" and no fields')
    if getattr(objective, "estimates_kl", False) and data == "pairs":
        raise InputError(f'objective.kind {kind} has estimates_kl, which is for single answers and not data = "pairs"')
    if not isinstance(fields, list | tuple) or not all(isinstance(name, str) and name.strip() for name in fields):
        raise InputError(f"objective.kind {kind}: fields must be a tuple of names, and is {fields!r}")
    if len({name.strip().casefold() for name in fields}) != len(fields) or len(fields) > MOST_FIELDS:
        raise InputError(f"objective.kind {kind}: fields may have up to {MOST_FIELDS} names, each of them once")
    if not isinstance(metrics, list | tuple):
        raise InputError(f"objective.kind {kind}: metrics must be a tuple of names, and is {metrics!r}")
    for name in metrics:
        if not isinstance(name, str) or name in FIELDS or not re.fullmatch(r"(?!validation_)\w+", name):
            raise InputError(f"objective.kind {kind}: the metric {name!r} is no word, or is in every record; rename it")


def _check_scorer(section: ObjectiveSection, scorer: Any, pairs: bool, fields: tuple[str, ...]) -> None:
    name = f"objective.kind {section.kind}"
    if not isinstance(scorer, Scorer | None):
        raise InputError(f"{name}: scorer must be a packtrain.Scorer, and is {scorer!r}")
    wants_a_teacher = scorer is not None and scorer.model == "teacher"
    if wants_a_teacher and not section.teacher:
        raise InputError(f"{name} needs objective.teacher: a Hugging Face folder, a hub id or a run")
    if section.teacher and not wants_a_teacher:
        raise InputError(
            f'{name} does not use objective.teacher; give the class `scorer = packtrain.Scorer("teacher")`, or remove '
            "the key"
        )
    if scorer and pairs and (scorer.top_k or scorer.temperature != 1):
        raise InputError(f"{name}: a scorer gives each answer of a pair one score; remove its top_k and temperature")
    if scorer and not scorer.is_stored_with_steps and REFERENCE in fields:
        raise InputError(f"{name}: its scorer's results cannot come from the records; remove {REFERENCE} from fields")
