"""What can be checked of a run's sampling before any sampler starts."""

from __future__ import annotations

from packtrain.errors import InputError
from packtrain.plugins.graders import GraderCode, load_grader
from packtrain.plugins.objectives import REFERENCE, ObjectiveCode
from packtrain.recipe.sampling import Rollouts
from packtrain_models.balancing import unexportable_biases
from packtrain_models.config import ModelConfig

_FIELDS_OF_A_ROLLOUT = ("advantages", "rewards", "logprobs", REFERENCE)


def load_reward(section: Rollouts) -> GraderCode:
    return load_grader("rollouts.reward", section.reward, section.code_path)


def refuse_what_cannot_be_sampled(config: ModelConfig) -> None:
    if config.vision:
        raise InputError("sampling is not implemented for a model that reads images; set model.vision=none")
    if unexportable_biases(config):
        raise InputError(
            f"model_type {config.model_type} has no place for the bias of moe.balance=bias, so a sampler would choose "
            "other experts than the ranks do; use another moe.balance"
        )


def check_rollouts(section: Rollouts, config: ModelConfig, objective: ObjectiveCode) -> None:
    """Refuse a model that cannot be sampled, a reward that cannot be loaded, and an objective with other fields."""
    refuse_what_cannot_be_sampled(config)
    load_reward(section)
    fields = set(objective.fields)
    if objective.pairs or fields.isdisjoint(_FIELDS_OF_A_ROLLOUT[:2]) or not fields.issubset(_FIELDS_OF_A_ROLLOUT):
        raise InputError(
            f"objective.kind {objective.kind} cannot train on rollouts; its `fields` must have advantages or rewards, "
            f"and no names but {', '.join(_FIELDS_OF_A_ROLLOUT)}"
        )
