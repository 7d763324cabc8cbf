"""Generating the answers to `evaluation.prompts` and to the tasks that have `score`, and grading the latter.

Where a whole copy of the model fits beside each rank's own state, each rank samples its share of the prompts with a KV
cache. Otherwise the ranks generate together with their shards, and each token takes a pass over all before it.
"""

from __future__ import annotations

import contextlib
import gc
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from packtrain.checkpoint.export import ReadBox
from packtrain.data.tasks.questions import GeneratedTask
from packtrain.layout.memory import BYTES_PER_VALUE
from packtrain.node.host import allowed_threads, free_memory
from packtrain.node.launch import RankSpec, RunSpec
from packtrain.node.link import Link
from packtrain.node.messages import Notice
from packtrain.plugins.user_code import UsersCodeFailed
from packtrain.sampling.engine import SampledModel
from packtrain.sampling.grading import Failed, GraderPool, describe_failure
from packtrain.sampling.jobs import Job
from packtrain.sampling.memory import bytes_for_a_token, weight_bytes
from packtrain.sampling.sampler import ModelSampler
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.saving.rank_state import StateView
from packtrain_models.balancing import unexportable_biases
from packtrain_models.boxes import Box

LikeliestTokens = Callable[[Sequence[Sequence[int]]], list[int]]  # gives the token that follows each sequence
_JOBS_AT_ONCE = 512  # on a rank, so that the watchdog sees it advance
_GRADERS = 2  # processes on each rank
_USABLE_SHARE = 0.8  # of the free memory


def gathering_reader(views: Sequence[StateView], mesh: Mesh) -> ReadBox:
    """Return a reader of the whole model's trained tensors. It is a collective, so all ranks must read alike."""
    by_name = defaultdict(list)
    for view in views:
        by_name[view.slice.name].append(view)

    def read(name: str, box: Box) -> np.ndarray:
        values = torch.zeros(box.shape, device=mesh.device)
        for (_, held), tensors in by_name[name]:
            if part := held.overlap(box):
                values[part.within(box)] = tensors["weight"].detach()[part.within(held)]
        return mesh.sum_(values).cpu().numpy()

    return read


class Answerer:
    """Generates greedily. All ranks call it together, and all get every result."""

    def __init__(
        self, run: RunSpec, spec: RankSpec, mesh: Mesh, link: Link, trained: ReadBox, likeliest: LikeliestTokens
    ) -> None:
        self._run = run
        self._spec = spec
        self._mesh = mesh
        self._link = link
        self._trained = trained
        self._likeliest = likeliest
        self._tokenizer = Tokenizer.from_str(run.questions.tokenizer)

    def results(self, with_texts: bool = False) -> tuple[dict[str, dict[str, Any]], list[list[int]]]:
        """Return each generated task's fields of a metrics record, and the tokens of the answer to each prompt."""
        questions = self._run.questions
        ends = questions.end_tokens
        by_task = [
            [Job(tuple(each.ids.tolist()), task.max_tokens, ends, task.stop) for each in task.prompts]
            for task in questions.generated
        ]
        prompts = [Job(ids, questions.max_tokens, ends) for ids in questions.prompts]
        answers = iter(self._answers([*(job for jobs in by_task for job in jobs), *prompts]))
        tasks = {
            task.name: self._graded(task, jobs, [next(answers) for _ in jobs], with_texts)
            for task, jobs in zip(questions.generated, by_task, strict=True)
        }
        return tasks, list(answers)

    def _answers(self, jobs: list[Job]) -> list[list[int]]:
        longest = max(len(job.prompt) + job.max_tokens for job in jobs)
        if unexportable_biases(self._run.config):
            reason = "Transformers' model has no place for the bias of moe.balance=bias"
        elif self._sum(np.array([not self._has_room(longest)], float)).any():
            reason = "a whole copy of the model does not fit beside a rank's own state"
        else:
            return self._with_a_cache(jobs, longest)
        if self._mesh.rank == 0:
            self._link.send(Notice("no_kv_cache", f"evaluation generates without a KV cache, which is slow: {reason}"))
        return self._without_a_cache(jobs)

    def _has_room(self, longest: int) -> bool:
        config = self._run.config
        width = BYTES_PER_VALUE[self._run.precision]
        if self._mesh.on_gpu:
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info(self._mesh.device)[0]
        else:
            free = free_memory() // min(self._mesh.layout.world_size, 4 * allowed_threads())
        return weight_bytes(config, width) + 4 * longest * bytes_for_a_token(config, width) < _USABLE_SHARE * free

    def _with_a_cache(self, jobs: list[Job], longest: int) -> list[list[int]]:
        run = self._run
        mesh = self._mesh
        files = {"tokenizer.json": run.questions.tokenizer.encode()}
        model = SampledModel(run.config, run.precision, run.recipe.seed, longest, files)
        by_length = sorted(range(len(jobs)), key=lambda number: len(jobs[number].prompt))
        share = by_length[mesh.rank :: mesh.layout.world_size]
        table = np.zeros((len(jobs), 1 + max(job.max_tokens for job in jobs)))  # each answer's length, and its tokens
        with contextlib.closing(ModelSampler(model, self._spec.inputs, "transformers", str(mesh.device))) as sampler:
            sampler.load(self._trained)
            for start in range(0, len(share), _JOBS_AT_ONCE):
                numbers = share[start : start + _JOBS_AT_ONCE]
                for number, (answer,) in zip(numbers, sampler.generate([jobs[n] for n in numbers]), strict=True):
                    table[number, : 1 + len(answer.tokens)] = len(answer.tokens), *answer.tokens
                self._link.steps += 1
        if mesh.on_gpu:
            gc.collect()
            torch.cuda.empty_cache()
        return [row[1 : 1 + row[0]] for row in self._sum(table).astype(int).tolist()]

    def _without_a_cache(self, jobs: list[Job]) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in jobs]
        going_on = list(zip(jobs, answers, strict=True))
        while going_on:
            tokens = self._likeliest([[*job.prompt, *answer] for job, answer in going_on])
            for (_, answer), token in zip(going_on, tokens, strict=True):
                answer.append(token)
            going_on = [
                (job, answer)
                for job, answer in going_on
                if len(answer) < job.max_tokens and not job.is_finished_by(answer, self._tokenizer)
            ]
        return answers

    def _graded(
        self, task: GeneratedTask, jobs: list[Job], answers: list[list[int]], with_texts: bool
    ) -> dict[str, Any]:
        """Grade this rank's share of a task's answers, and return the task's fields."""
        pairs = list(zip(jobs, answers, strict=True))
        texts = [job.text_of(answer, self._tokenizer) for job, answer in pairs]
        share = range(self._mesh.rank, len(texts), self._mesh.layout.world_size)
        with contextlib.closing(GraderPool(task.grader, _GRADERS, task.timeout)) as pool:
            grades = pool.grade([(task.prompts[n].record, texts[n]) for n in share], stops_at_a_failure=True)
        scores = np.zeros(len(texts))
        for number, grade in zip(share, grades, strict=True):
            if isinstance(grade, Failed):
                raise UsersCodeFailed(describe_failure(task.grader, task.prompts[number].place, texts[number], grade))
            scores[number] = grade or 0.0
        scores = self._sum(scores)
        cut_off = sum(not job.is_finished_by(answer, self._tokenizer) for job, answer in pairs)
        return task.results(scores, cut_off) | ({"answers": texts, "scores": scores.tolist()} if with_texts else {})

    def _sum(self, local: np.ndarray) -> np.ndarray:
        return self._mesh.sum_(self._mesh.to_device(torch.from_numpy(local))).cpu().numpy()
