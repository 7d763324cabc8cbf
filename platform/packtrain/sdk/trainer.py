"""The ranks as a Python object, for the user's own loop."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import IO, TYPE_CHECKING, Any, Self

import numpy as np

from packtrain.checkpoint.export import DTYPES
from packtrain.cluster.connection import Connection
from packtrain.data.steps.settings import checked_settings
from packtrain.data.tasks.prompts import PromptEncoder
from packtrain.driver.requests import Requests, ScoreRequest
from packtrain.driver.stepping import checked_rows, step_request
from packtrain.driver.training import run_training
from packtrain.errors import InputError, RunError
from packtrain.metrics.log import Log
from packtrain.model.exported import refuse_what_no_adapter_holds
from packtrain.node.calls import PlainTask, ReadWeights, SaveCheckpoint
from packtrain.preparation.questions import end_tokens_of
from packtrain.preparation.sampling import refuse_what_cannot_be_sampled
from packtrain.recipe.recipe import Recipe
from packtrain.sampling.rollouts import SampleArguments, extended, rollouts_of
from packtrain.sdk.run import Run
from packtrain.storage.location import Location
from packtrain.text.progress import Task
from packtrain_models.parameters import is_adapter

if TYPE_CHECKING:
    from torch import Tensor


class Trainer:
    """Starts the ranks, or continues the run in `run.dir`, and trains on the rows that it is given.

    A row is a record as in a file. Through a fault or a resize, a call only returns later. A bad row raises
    `InputError` and changes nothing; once the run has failed or was stopped, every call raises `RunError`. Use it in a
    `with`, or call `close`. The cluster and the further arguments are as for `train`.
    """

    def __init__(
        self,
        recipe: Recipe | str | os.PathLike[str],
        *,
        accept_changes: bool = False,
        log: IO[str] | None = None,
        log_style: str = "auto",
        log_every: int = 1,
    ) -> None:
        recipe = _without_sources(recipe.anchored() if isinstance(recipe, Recipe) else Recipe.load(recipe))
        self._dir = recipe.run.dir or ""
        self._requests = Requests()
        self._stepping = threading.Lock()
        self._last_step: Future[Any] | None = None
        self._ending: Future[None] = Future()
        self._released = threading.Event()
        self._has_raised = False
        output = Log(log, style=log_style, every=log_every)
        self._driver = threading.Thread(target=self._drive, args=(recipe, output, accept_changes), daemon=True)
        self._driver.start()
        try:
            self._ask(ReadWeights((), "fp32"))  # it is answered once the ranks have every step that counts
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        self._first_iteration = self._requests.iteration
        self._sample_calls = itertools.count()

    def _drive(self, recipe: Recipe, log: Log, accept_changes: bool) -> None:
        """Run the driver, and then hold the connection until `close`.

        The cluster outlasts the run, since the user's own actors may be on it.
        """
        with Connection() as connection:
            try:
                run_training(
                    recipe, log, connection, accept_changes=accept_changes, requests=self._requests, notifies=True
                )
                why = "this Trainer is closed" if self._requests.has_ended else "the run was stopped"
                self._requests.fail(RunError(f"{why}; a new Trainer continues {self._dir}"))
                self._ending.set_result(None)
            except BaseException as error:
                self._requests.fail(error)
                self._ending.set_exception(error)
            self._released.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            return self.close()
        self._requests.stop = f"the loop raised {type(error).__name__}"
        with contextlib.suppress(RunError, InputError):  # the first error is the one to show
            self.close()

    def __repr__(self) -> str:
        return f"Trainer({self._dir!r}, iteration={self._requests.iteration})"

    def close(self) -> None:
        """Write a checkpoint of the last step, and end the ranks."""
        self._requests.has_ended = True
        self._released.set()
        self._requests.wake()
        self._driver.join()
        if not self._has_raised:
            self._result_of(self._ending)

    @property
    def iteration(self) -> int:
        """The steps that count. After Ctrl-C in `step` it waits for that step, which is still trained."""
        if self._last_step and not self._stepping.locked():
            wait([self._last_step])
        return self._requests.iteration

    @property
    def run(self) -> Run:
        return Run(self._dir)

    def step(
        self, rows: Iterable[Any], *, lr: float | None = None, metrics: Mapping[str, float] | None = None
    ) -> dict[str, Any]:
        """Train one iteration on exactly these rows. Returns its metrics record, once the rows are stored.

        `lr` replaces the schedule's rate for this step. `metrics` are numbers of your own, which go into the record's
        `metrics`, and from there into the log, the trackers and the report. Both are stored with the rows.
        """
        requests = self._requests
        prepared = requests.prepared
        settings = checked_settings(lr, metrics)
        if (
            settings.fields
            and prepared.objective.pickled
            and "metrics" in getattr(prepared.objective.create(), "metrics", ())
        ):
            raise InputError(f"objective.kind {prepared.objective.kind} has a metric named metrics; rename it")
        with self._stepping:
            wait([self._last_step] if self._last_step else [])
            if requests.iteration >= prepared.data.length:
                raise InputError(f"the run has its {prepared.data.length} iterations; raise train.iterations to go on")
            read = checked_rows(rows, requests, prepared.objective)
            with requests.sampling.turn(prepared.recipe.sampler.staleness), self._showing_only_the_message():
                self._last_step = requests.ask(step_request(read, settings, requests))
                return self._last_step.result()

    def save(self) -> None:
        """Write a checkpoint of the last step, and return once it is complete. Before the first step there is none."""
        if self.iteration:
            self._ask(SaveCheckpoint())

    def sample(
        self,
        prompts: Iterable[Any],
        n: int = 1,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        stop: str | int | Sequence[str | int] | None = None,
        seed: int | None = None,
    ) -> list[list[dict[str, Any]]]:
        """Return `n` rollouts for each prompt, which `step` and `score` take as they are. Any thread may call this.

        A prompt is text, token ids, a list of messages, a record, or an earlier rollout that is to go on. An answer
        ends at an end token, at a `stop` text or token id, after `max_tokens`, or where the rollout has `data.seq_len`
        tokens. The temperature is by default the `policy` objective's, and 0 is greedy. Without a `seed`, each call
        gets new random numbers.
        """
        prepared = self._requests.prepared
        if isinstance(prompts, Mapping | str | bytes) or not isinstance(prompts, Iterable):
            raise InputError(f"the prompts must be a list, and are a {type(prompts).__name__}; put one in a list")
        refuse_what_cannot_be_sampled(prepared.config)
        prompts = list(prompts)
        temperature = prepared.objective.temperature if temperature is None else temperature
        keys = (prepared.recipe.seed, self._first_iteration, next(self._sample_calls)) if seed is None else seed
        seq_len = prepared.data.plan.phase(self._requests.iteration + 1).seq_len
        jobs = SampleArguments(n, max_tokens, temperature, stop, keys).jobs(prompts, self._encoder, seq_len, self._ends)
        with self._showing_only_the_message():
            results = [each.result() for each in self._requests.sampling.submit(jobs)]
        tokenizer = prepared.data.codec.tokenizer
        return [
            rollouts_of(job, sampled, tokenizer, prompt)
            for job, sampled, prompt in zip(jobs, results, prompts, strict=True)
        ]

    def extend(self, rollout: Mapping[str, Any], addition: Any) -> dict[str, Any]:
        """Return the rollout with a tool's or a user's reply appended, as a prompt for the episode's next answer.

        `addition` is a list of messages, or text or token ids that are appended as they are. Its tokens are not
        trained. The rollout's own tokens are kept, and never decoded and tokenised again.
        """
        return extended(rollout, addition, self._encoder)

    @functools.cached_property
    def _encoder(self) -> PromptEncoder:
        prepared = self._requests.prepared
        return PromptEncoder(prepared.data.codec, prepared.config.vocab_size)

    @functools.cached_property
    def _ends(self) -> list[int]:
        prepared = self._requests.prepared
        codec = prepared.data.codec
        return [*end_tokens_of(prepared.tokenizer_files(), codec), *prepared.source.end_tokens(codec, ())]

    def score(
        self, rows: Iterable[Any], *, initial: bool = False, temperature: float | None = None
    ) -> list[list[float]]:
        """For each row, each token's log-probability, which is 0 for the first and for padding.

        `initial` takes the weights that the run began with. The temperature is by default the `policy` objective's.
        """
        temperature = self._requests.prepared.objective.temperature if temperature is None else temperature
        if not 0 < temperature < math.inf:
            raise InputError(f"the temperature is {temperature}; make it a positive number")
        read = checked_rows(rows, self._requests, None)
        if len(split := np.flatnonzero(np.diff(read.rows.rows) == 0)):
            raise InputError(
                f"row {read.rows.rows[split[0]]}: the chat template makes several documents of this conversation; "
                "give its input_ids"
            )
        queue = self._requests.sampling
        with Task("scoring"), queue.turn(None) if initial or queue.has_shared_samplers else contextlib.nullcontext():
            scores = self._ask(ScoreRequest(read.rows.to_be_scored(every_token=True), temperature, initial))
        padded = zip(read.rows.by_document(scores), read.padding, strict=True)
        return [np.pad(each, padding).tolist() for each, padding in padded]

    def weights(self, *, adapter: bool = False, precision: str | None = None) -> Iterator[tuple[str, Tensor]]:
        """The tensors that an export would hold, one at a time and on the CPU, by default in the training precision.

        LoRA is merged in, unless `adapter` asks for that alone, under PEFT's names. Merged tensors are by default
        in fp32, since 16 bits would round a small update away. Take all of the tensors before the next step.
        """
        from packtrain.sdk.live_weights import live_weights

        is_merged = not adapter and any(map(is_adapter, self._requests.prepared.config.parameters))
        precision = precision or ("fp32" if is_merged else self._requests.precision)
        if precision not in DTYPES:
            raise InputError(f"the precision {precision} is unknown; use {', '.join(DTYPES)}")
        if adapter:
            refuse_what_no_adapter_holds(self._requests.prepared.config, Location.of(self._dir))
        return live_weights(self._requests, self.iteration, adapter, precision)

    def _ask(self, asked: ScoreRequest | PlainTask) -> Any:
        return self._result_of(self._requests.ask(asked))

    def _result_of(self, result: Future[Any]) -> Any:
        with self._showing_only_the_message():
            return result.result()

    @contextlib.contextmanager
    def _showing_only_the_message(self) -> Iterator[None]:
        """Note that the user has seen the run's error, and drop the driver's frames, which would only hide it."""
        try:
            yield
        except Exception as error:
            self._has_raised |= self._requests.has_failed
            if isinstance(error, RunError | InputError):
                raise error.with_traceback(None) from error.__cause__
            raise


def _without_sources(recipe: Recipe) -> Recipe:
    if not recipe.data.sources:
        return recipe
    unused: dict[str, Any] = {"data.sources": []} | ({"rollouts": None} if recipe.rollouts else {})
    if recipe.data.validation and not isinstance(recipe.data.validation, tuple):
        unused["data.validation"] = 0
    unused |= {f"train.{key}": None for key in ("tokens", "epochs") if getattr(recipe.train, key)}
    warnings.warn(f"a Trainer trains on the rows that it is given, and does not use {', '.join(unused)}", stacklevel=3)
    return recipe.override(unused)
