"""An objective's scorer, from its declaration to what the ranks are told about it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packtrain.data.cache.corpus import Corpus
from packtrain.data.cache.files import key_of
from packtrain.data.documents.tokenizer import Codec, load_codec, tokenizer_difference
from packtrain.data.prepare import PreparedData
from packtrain.data.scores import PairScoreStore, ScoreStore, TokenScoreStore, bytes_for_a_token
from packtrain.data.step_source import StepSource
from packtrain.errors import InputError
from packtrain.layout.exact_layouts import for_a_teacher
from packtrain.layout.memory import BYTES_PER_VALUE
from packtrain.layout.ranks import Layout
from packtrain.layout.teacher import TOO_LARGE_ADVICE, TeacherLayout, check_beside_the_student, teacher_layout
from packtrain.model.teacher import Teacher
from packtrain.node.launch import LayoutPlan, RunSpec, ScoringPlan, SecondModel
from packtrain.plugins.objectives import ObjectiveCode, Scorer
from packtrain.recipe.inputs import TEACHER
from packtrain.recipe.recipe import Recipe
from packtrain.storage.location import Location
from packtrain_models.config import ModelConfig


def exact_scoring_settings(plan: LayoutPlan) -> dict[str, Any]:
    """Return what decides the bits of an exact run's scores, beside the model, the device and the context size.

    The result is empty for a dense model in one leaf, whose scores have the bits that earlier releases stored.
    """
    settings: dict[str, Any] = {"exact in leaves": plan.leaves} if plan.leaves != 1 else {}
    return settings | ({"exact with each expert's result rounded": True} if plan.run.config.routers else {})


@dataclass(frozen=True)
class PreparedScorer:
    """A scorer that the ranks must run, with any second model that it needs."""

    scorer: Scorer  # with a `top_k` that the vocabulary can give
    vocab_size: int  # the number of ids that both models have; either may have spare rows beyond its tokenizer's
    scores_pairs: bool
    teacher: Teacher | None  # None if the scorer is the run's initial model
    # Whether a teacher stays on the ranks beside the student, and so shares its layout and its memory. It must if
    # the steps are not known ahead. Otherwise it scores the corpus and is gone before the student is built.
    is_resident: bool

    @classmethod
    def of(
        cls, recipe: Recipe, config: ModelConfig, objective: ObjectiveCode, source: StepSource
    ) -> PreparedScorer | None:
        """Return None if the objective has no scorer, or if its records bring their scores with them."""
        if objective.scorer is None or objective.records_bring_scores:
            return None
        teacher = Teacher.of(recipe)
        is_resident = teacher is not None and not source.is_known_ahead
        if teacher and is_resident:
            check_beside_the_student(recipe, teacher.config)
        vocab_size = min(config.vocab_size, teacher.config.vocab_size) if teacher else config.vocab_size
        scorer = replace(objective.scorer, top_k=min(objective.scorer.top_k, vocab_size))
        return cls(scorer, vocab_size, objective.pairs, teacher, is_resident)

    def check_tokenizer(self, codec: Codec, cache: Path, corpora: Sequence[Corpus] = ()) -> None:
        """Refuse a teacher to which the student's token ids would mean something else."""
        if (teacher := self.teacher) is None:
            return
        name = f"{TEACHER}: {teacher.model.source}"
        if (folder := teacher.tokenizer_folder) is None:
            warnings.warn(f"{name} holds no tokenizer, so it is taken to have the student's", stacklevel=1)
        elif difference := tokenizer_difference(codec.definition, load_codec(folder, None, cache).definition):
            raise InputError(
                f"{name} has another tokenizer than the student ({difference}); use a teacher of the same family, or "
                "train on text that it generates"
            )
        largest = max((corpus.description["largest"][0] for corpus in corpora), default=0)
        if largest >= teacher.config.vocab_size:
            raise InputError(
                f"{name} has {teacher.config.vocab_size} tokens, and the data has the id {largest}; use a teacher with "
                "the student's tokenizer"
            )

    @property
    def needs_the_initial_weights(self) -> bool:
        """Whether the ranks score with the run's initial model."""
        return self.teacher is None

    @property
    def input_digests(self) -> dict[str, str]:
        """The digest of any second model's weights, under the recipe key that names them."""
        return {TEACHER: self.teacher.digest} if self.teacher else {}

    @property
    def input_folders(self) -> dict[str, Path]:
        """The folder of any second model's weights, under the recipe key that names them."""
        return {TEACHER: self.teacher.weights} if self.teacher else {}

    @property
    def bytes_for_a_token(self) -> int:
        """The size of a trained token's stored scores. A pair's two sums are too small to count."""
        return 0 if self.scores_pairs else bytes_for_a_token(self.scorer.top_k, self.vocab_size)

    def store_bytes(self, data: PreparedData) -> int:
        """Return an upper bound on the size of the corpus's scores, as if every token were trained."""
        tokens = sum(len(needed.samples) * needed.phase.seq_len for needed in data.plan.needed(1, data.iterations))
        return tokens * self.bytes_for_a_token

    def describe(self, data: PreparedData) -> Iterator[str]:
        """Yield the log's line on a teacher that scores the corpus."""
        if self.teacher and not self.is_resident:
            config = self.teacher.config
            scores = f"{self.scorer.top_k} likeliest tokens" if self.scorer.top_k else "scores"
            size = f"; its {scores} take at most {self.store_bytes(data) / 1e9:,.3f} GB" * (not self.scores_pairs)
            yield f"teacher: {config.model_type}, {config.parameter_count:,} parameters{size}"

    def resident_bytes(self, run: RunSpec, iteration: int, layout: Layout, capability: int | None) -> int:
        """Return the memory that the scorer takes from each rank while that trains, with one sample at a time."""
        if not self.is_resident:
            return 0
        return self._teacher_layout(run, iteration, layout, 1, capability, available=0).needed_bytes

    def plan(self, student: LayoutPlan, memory: int, initial_model_key: str) -> ScoringPlan:
        """Plan the scoring on the student's ranks, each of which can have `memory` bytes.

        `initial_model_key` is a hash of all that decides what the initial model computes at this layout.
        """
        run = student.run
        second_model = self._second_model(self.teacher, student, memory) if self.teacher else None
        settings: list[Any] = [self.scorer.top_k, self.vocab_size, self.scorer.temperature, run.precision]
        if second_model is None:
            key = initial_model_key if self.scores_pairs else key_of(initial_model_key, *settings)
        else:
            plan = second_model.plan
            if run.recipe.train.exact:
                settings += [{**Layout(context=plan.layout.context), "data": None}, 1, run.device]
                settings += exact_scoring_settings(plan).items()
            key = key_of(plan.run.weights_key, *settings)
        return ScoringPlan(self.scorer, self.vocab_size, self._store(run.recipe, key), second_model)

    def _store(self, recipe: Recipe, key: str) -> ScoreStore:
        if self.scores_pairs:
            return PairScoreStore(Location.of(recipe.run.dir or ""), key)
        root = Location.of(recipe.data.store or recipe.run.dir or "")
        return TokenScoreStore(root, key, self.scorer.top_k, self.vocab_size)

    def _second_model(self, teacher: Teacher, student: LayoutPlan, memory: int) -> SecondModel:
        recipe = student.run.recipe
        longest = max(student.micro_sizes, key=lambda start: recipe.at(start).data.seq_len)
        micro_size = 1 if recipe.train.exact else min(student.micro_sizes.values())
        chosen = self._teacher_layout(student.run, longest, student.layout, micro_size, student.capability, memory)
        train = for_a_teacher(recipe, teacher.config, student.layout).train
        run = replace(
            student.run,
            recipe=recipe.model_copy(update={"parallel": chosen.parallel, "memory": chosen.memory, "train": train}),
            config=teacher.config,
            weights_key=key_of(teacher.digest, teacher.config.written, teacher.config.implementation),
        )
        micro_sizes = dict.fromkeys(student.micro_sizes, chosen.micro_size)
        plan = LayoutPlan(run, chosen.layout, micro_sizes, capability=student.capability)
        return SecondModel(TEACHER, plan, chosen.needed_bytes)

    def _teacher_layout(
        self, run: RunSpec, iteration: int, student: Layout, micro_size: int, capability: int | None, available: int
    ) -> TeacherLayout:
        assert self.teacher is not None
        recipe = run.recipe.at(iteration)
        width = BYTES_PER_VALUE[run.precision]
        return teacher_layout(
            recipe, self.teacher.config, student, micro_size, run.device, width, capability, available, self.is_resident
        )

    def memory_warnings(self, plan: ScoringPlan, available: int) -> Iterator[str]:
        """Yield a warning if a teacher that has the ranks to itself is still too large for them."""
        teacher = plan.second_model
        if teacher and not self.is_resident and teacher.needed_bytes > available:
            yield (
                f"warning: the teacher will probably run out of memory: at {teacher.plan.layout}, its leanest layout "
                f"on these ranks, one needs about {teacher.needed_bytes / 2**30:.1f} GiB and has "
                f"{available / 2**30:.1f}; {TOO_LARGE_ADVICE}"
            )
