"""What the ranks are told of a teacher, and what its scores will take."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from packtrain.data.cache.corpus import Corpus
from packtrain.data.cache.files import key_of
from packtrain.data.documents.tokenizer import Codec, load_codec, tokenizer_difference
from packtrain.data.prepare import PreparedData
from packtrain.data.teacher_scores import TeacherScores, bytes_for_a_token
from packtrain.errors import InputError
from packtrain.layout.memory import BYTES_PER_VALUE
from packtrain.layout.teacher import teacher_layout
from packtrain.model.teacher import Teacher
from packtrain.node.messages import Distilling, Launch


def check_teacher(teacher: Teacher, codec: Codec, cache: Path, corpora: Sequence[Corpus] = ()) -> None:
    """Refuses a teacher to which the student's token ids would mean something else."""
    name = f"objective.teacher: {teacher.model.source}"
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
            f"{name} has {teacher.config.vocab_size} tokens, and the data has the id {largest}; use a teacher with the "
            "student's tokenizer"
        )


def store_bytes(teacher: Teacher, data: PreparedData) -> int:
    """At most, since only the trained tokens are scored."""
    tokens = sum(len(each.samples) * each.phase.seq_len for each in data.plan.needed(1, data.iterations))
    return tokens * bytes_for_a_token(teacher.top_k, teacher.vocab_size)


def distilling(teacher: Teacher, student: Launch, memory: int) -> Distilling:
    """`memory`: the bytes that a rank can have."""
    recipe = student.recipe
    longest = max(student.micro_sizes, key=lambda start: recipe.at(start).data.seq_len)
    micro = 1 if recipe.train.exact else min(student.micro_sizes.values())
    width = BYTES_PER_VALUE[student.precision]
    chosen = teacher_layout(
        recipe.at(longest), teacher.config, student.layout, micro, student.device, width, student.capability, memory
    )
    launch = replace(
        student,
        recipe=recipe.model_copy(update={"parallel": chosen.parallel, "memory": chosen.memory}),
        config=teacher.config,
        layout=chosen.layout,
        micro_sizes=dict.fromkeys(student.micro_sizes, chosen.micro_size),
        weights_key=key_of(teacher.digest, teacher.config.written, teacher.config.implementation),
    )
    temperature = recipe.objective.temperature or 1.0
    decided_by = [launch.weights_key, teacher.top_k, teacher.vocab_size, temperature, student.precision]
    if recipe.train.exact:
        decided_by += [{**chosen.layout, "data": None}, launch.token_multiple, student.device]
    folder = TeacherScores.folder_in(recipe.data.store or recipe.run.dir or "", key_of(*decided_by))
    return Distilling(
        TeacherScores(folder, teacher.top_k, teacher.vocab_size, temperature), launch, chosen.needed_bytes
    )
