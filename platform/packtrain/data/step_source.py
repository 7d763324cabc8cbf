"""Where the data of each iteration comes from: the corpus, a `packtrain.Trainer`, rollouts, or stored steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from packtrain.data.cache.files import key_of
from packtrain.layout.ranks import describe_batch
from packtrain.recipe.recipe import Recipe
from packtrain.storage.location import Location

if TYPE_CHECKING:  # a step source travels to the rank groups, which need no tokenizer
    from packtrain.data.cache.corpus import Corpus
    from packtrain.data.documents.tokenizer import Codec
    from packtrain.data.order.plan import DataPhase


class StepSource(Protocol):
    """What the rest of Packtrain needs to know about the origin of a run's steps."""

    name: str  # as messages call it
    # Whether every step follows from the recipe, so that each rank reads its own samples. Otherwise the driver stores
    # each step's rows and sends them to the ranks, which can also be asked to score rows with the initial weights.
    is_known_ahead: bool
    # Whether further requests may come at any time, so that the ranks wait for them even at the run's last iteration.
    is_open_ended: bool
    makes_new_steps: bool  # whether the run can go on beyond any stored steps

    def end_tokens(self, codec: Codec, corpora: Sequence[Corpus]) -> list[int]:
        """Return the special tokens that the trained answers end with."""

    def may_hold_conversations(self, corpora: Sequence[Corpus]) -> bool:
        """Return whether any step may go through the chat template."""

    def identity(self, codec: Codec) -> dict[str, Any]:
        """Return, by recipe key, what decides the steps' tokens and is not covered by the corpora's digests."""

    def replay_overrides(self, run: Location) -> dict[str, Any]:
        """Return the overrides with which another run gets the same steps as this one."""

    def describe_batches(self, phase: DataPhase, replicas: int, micro_size: int) -> str:
        """Return the log's line on how a step is cut into micro-batches."""


class CorpusSource:
    """Each step is the next global batch of samples from the recipe's `data.sources`."""

    name = "data.sources"
    is_known_ahead = True
    makes_new_steps = True
    is_open_ended = False

    def end_tokens(self, codec: Codec, corpora: Sequence[Corpus]) -> list[int]:
        return sorted({token for corpus in corpora for token in corpus.description["end_tokens"]})

    def may_hold_conversations(self, corpora: Sequence[Corpus]) -> bool:
        return any(corpus.description["format"] in ("chat", "pairs") for corpus in corpora)

    def identity(self, codec: Codec) -> dict[str, Any]:
        return {}

    def replay_overrides(self, run: Location) -> dict[str, Any]:
        return {}

    def describe_batches(self, phase: DataPhase, replicas: int, micro_size: int) -> str:
        return f"{describe_batch(phase.global_size, replicas, micro_size)}; {phase.seq_len} tokens each"


class ReplaySource:
    """Each step is a list of rows that this run, or the one in `data.replay`, has stored."""

    name = "a packtrain.Trainer's steps"
    is_known_ahead = False
    makes_new_steps = False
    is_open_ended = False

    def end_tokens(self, codec: Codec, corpora: Sequence[Corpus]) -> list[int]:
        from packtrain.data.documents.chat import ChatRenderer

        return ChatRenderer(codec).end_tokens if codec.template else []

    def may_hold_conversations(self, corpora: Sequence[Corpus]) -> bool:
        return True

    def identity(self, codec: Codec) -> dict[str, Any]:
        return {"model.tokenizer": key_of(sorted(codec.tokenizer.get_vocab().items()))}

    def replay_overrides(self, run: Location) -> dict[str, Any]:
        return {"data.replay": str(run)}

    def describe_batches(self, phase: DataPhase, replicas: int, micro_size: int) -> str:
        return f"rows of up to {phase.seq_len} tokens, in micro-batches of up to {micro_size * phase.seq_len}"


class TrainerSource(ReplaySource):
    """After any stored steps that the ranks' state lacks, each step is what the user gives to `Trainer.step`."""

    is_open_ended = True
    makes_new_steps = True


class RolloutSource(ReplaySource):
    """After any stored steps, each step is the rewarded answers to the next prompts of the recipe's `data.sources`."""

    name = "rollouts"
    makes_new_steps = True


def step_source_of(recipe: Recipe) -> StepSource:
    """Return the source that the recipe trains on by itself, as under `packtrain train`."""
    if recipe.rollouts:
        return RolloutSource()
    return CorpusSource() if recipe.data.sources else ReplaySource()
