"""The loop of a recipe with `rollouts`: take the next prompts, sample groups, reward them, and train.

It is a thread of the driver, and asks for steps as a `Trainer` does. A step's prompts follow from its number, and its
rows are stored before it counts. So after any fault the loop goes on at the first step that does not count.
"""

from __future__ import annotations

import json
import statistics
import threading
from concurrent.futures import Future
from typing import Any, NamedTuple

from packtrain.data.prompt_sets import prompts_of
from packtrain.data.steps.settings import StepSettings
from packtrain.data.tasks.questions import GradedPrompt
from packtrain.driver.requests import Requests
from packtrain.driver.samplers import SamplerFleet
from packtrain.driver.stepping import checked_rows, step_request
from packtrain.errors import RunError
from packtrain.node.calls import ReadWeights
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.preparation.questions import end_tokens_of
from packtrain.preparation.sampling import load_reward
from packtrain.sampling.grading import Failed, describe_failure
from packtrain.sampling.jobs import Job, seeds_for
from packtrain.sampling.rollouts import Rollout, advantages_of, rollouts_of
from packtrain.sampling.turns import Sampled

_SHOWN_EVERY = 10  # iterations
_SHOWN_CHARACTERS = 2000  # of a prompt or an answer, in the events; the log has a fifth of that


class _Asked(NamedTuple):
    prompt: GradedPrompt
    job: Job
    result: Future[Sampled]


class RolloutLoop:
    """Runs from entering a `with` to leaving it. An error of the loop stops the run, and is raised on leaving."""

    def __init__(self, prepared: PreparedRun, requests: Requests, samplers: SamplerFleet) -> None:
        assert prepared.recipe.rollouts is not None
        self._prepared = prepared
        self._section = prepared.recipe.rollouts
        self._requests = requests
        self._samplers = samplers
        self._grader = load_reward(self._section)
        self._tokenizer = prepared.data.codec.tokenizer
        self._end_tokens = frozenset(end_tokens_of(prepared.tokenizer_files(), prepared.data.codec))
        self._asked: dict[int, list[_Asked]] = {}  # by iteration
        self._error: Exception | None = None

    def __enter__(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def __exit__(self, _: object, raised: BaseException | None, __: object) -> None:
        error = self._error
        self._requests.fail(RunError("the run has ended"))
        if error and not raised:
            raise error

    def _run(self) -> None:
        try:
            self._requests.ask(ReadWeights((), "fp32")).result()  # it is answered once the ranks have all stored steps
            for iteration in range(self._requests.iteration + 1, self._prepared.data.length + 1):
                self._step(iteration)
        except Exception as error:
            self._error = error
            self._requests.stop = "the rollouts cannot go on"
            self._requests.wake()

    def _step(self, iteration: int) -> None:
        recipe = self._prepared.recipe
        staleness = recipe.sampler.staleness
        self._ask_for(iteration)
        asked = self._asked[iteration]
        groups = [rollouts_of(each.job, each.result.result(), self._tokenizer) for each in asked]
        for later in range(iteration + 1, min(iteration + staleness, self._prepared.data.length) + 1):
            self._ask_for(later)
        del self._asked[iteration]
        rows, fields = self._rewarded(iteration, asked, groups) if asked else ([self._row_to_pass_over()], {})
        read = checked_rows(rows, self._requests, self._prepared.objective)
        with self._requests.sampling.turn(staleness):
            self._requests.ask(step_request(read, StepSettings(fields=fields), self._requests)).result()

    def _row_to_pass_over(self) -> Rollout:
        """Return a row for an iteration that `data.skip` names. The ranks need a step for it, and do not train that."""
        return {"input_ids": [0, 0], **dict.fromkeys(self._prepared.objective.fields, 0.0)}

    def _ask_for(self, iteration: int) -> None:
        """Give the samplers an iteration's prompts, unless they have them. One that `data.skip` names has none."""
        if iteration in self._asked:
            return
        prepared = self._prepared
        section = self._section
        data = prepared.data
        prompts = [] if prepared.recipe.data.skips(iteration) else prompts_of(iteration, data.plan, data.corpora)
        jobs = [
            Job(
                prompt=tuple(prompt.ids.tolist()),
                max_tokens=min(section.max_tokens, data.plan.phase(iteration).seq_len - len(prompt.ids)),
                end_tokens=self._end_tokens,
                stop=section.stop,
                temperature=prepared.objective.temperature,
                seeds=seeds_for(section.group, prepared.recipe.seed, iteration, number),
            )
            for number, prompt in enumerate(prompts)
        ]
        self._asked[iteration] = list(map(_Asked, prompts, jobs, self._requests.sampling.submit(jobs)))

    def _rewarded(
        self, iteration: int, asked: list[_Asked], groups: list[list[Rollout]]
    ) -> tuple[list[Rollout], dict[str, float]]:
        """Return the step's rows with their advantages, and the figures for its record."""
        rewards = self._rewards(iteration, asked, groups)
        advantages = advantages_of(rewards, self._section.scale_rewards)
        offered: list[Rollout] = [
            rollout | {"advantages": advantage, "rewards": reward}
            for each in zip(groups, advantages, rewards, strict=True)
            for rollout, advantage, reward in zip(*each, strict=True)
        ]
        if iteration % _SHOWN_EVERY == 0 or iteration in (1, self._prepared.data.length):
            self._show(iteration, asked, groups, rewards)
        figures: dict[str, list[float]] = {
            "reward": [row["rewards"] for row in offered],
            "answer_tokens": [sum(row["loss_mask"]) for row in offered],
            "cut_off_share": [not row["finished"] for row in offered],
            "no_signal_share": [min(each) == max(each) for each in rewards],
            "staleness": [iteration - 1 - row["iteration"] for row in offered],
        }
        kept = ("input_ids", "loss_mask", *self._prepared.objective.fields)
        rows = [{name: row[name] for name in kept if name in row} for row in offered]
        return rows, {name: statistics.fmean(values) for name, values in figures.items()}

    def _rewards(self, iteration: int, asked: list[_Asked], groups: list[list[Rollout]]) -> list[list[float]]:
        section = self._section
        answers = [
            (each.prompt, rollout["text"]) for each, group in zip(asked, groups, strict=True) for rollout in group
        ]
        grades = self._samplers.grade(self._grader, section, [(prompt.record, text) for prompt, text in answers])
        failures = [
            describe_failure(self._grader, prompt.place, text, grade)
            for (prompt, text), grade in zip(answers, grades, strict=True)
            if isinstance(grade, Failed)
        ]
        if failures and section.failed_reward is None:
            raise RunError(
                f"in iteration {iteration}, {failures[0]}\nNo step is lost, and the same command continues the run. To "
                "go on through such failures, set rollouts.failed_reward to the reward that they are to get"
            )
        if failures:
            text = (
                f"warning: {len(failures)} answers of iteration {iteration} get rollouts.failed_reward. {failures[0]}"
            )
            self._requests.tell("reward_failed", text, iteration=iteration, count=len(failures), cause=failures[0])
        rewards = [grade if isinstance(grade, float) else section.failed_reward or 0.0 for grade in grades]
        return [rewards[start : start + section.group] for start in range(0, len(rewards), section.group)]

    def _show(
        self, iteration: int, asked: list[_Asked], groups: list[list[Rollout]], rewards: list[list[float]]
    ) -> None:
        """Log the best and the worst answer of the group in which they differ most."""
        number = max(range(len(groups)), key=lambda n: max(rewards[n]) - min(rewards[n]))
        prompt = self._tokenizer.decode(list(asked[number].job.prompt), skip_special_tokens=False)
        places = dict.fromkeys(rewards[number].index(pick(rewards[number])) for pick in (max, min))
        shown: list[dict[str, Any]] = [
            {"prompt": _shortened(prompt), "text": _shortened(groups[number][n]["text"]), "reward": rewards[number][n]}
            for n in places
        ]

        def quoted(text: str) -> str:
            return json.dumps(_shortened(text, _SHOWN_CHARACTERS // 5), ensure_ascii=False)

        lines = [f"rollouts of iteration {iteration}, for the prompt {quoted(prompt)}:"]
        lines += [f"  reward {each['reward']:.4g}: {quoted(each['text'])}" for each in shown]
        self._requests.tell("rollouts", "\n".join(lines), iteration=iteration, rollouts=shown)


def _shortened(text: str, most: int = _SHOWN_CHARACTERS) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"
