"""Seeded sequences of commands on real run folders, each checked against a plain model of what its user meant.

Everything but the ranks is real. In their place, a checkpoint gets a shard that stands for all that was trained.
"""

import contextlib
import copy
import json
import random
import shutil
import uuid
import zlib
from collections import Counter
from dataclasses import dataclass, field

from packtrain import InputError, Recipe, Run
from packtrain.checkpoint.state import Progress, Shard
from packtrain.data.order.samples import Samples
from packtrain.metrics.log import Log
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.learning import Optim
from packtrain.recipe.schedule import learning_rate
from packtrain.runs.commits.branching import with_parent_pinned
from packtrain.runs.commits.pinning import known_weights, with_models_pinned
from packtrain.runs.folder import RunFolder
from packtrain.runs.lock import RunLock
from packtrain.runs.recorder import Recorder
from packtrain.storage.location import Location

LENGTH, RATE, BATCH, SCHEDULE = "train.iterations", "optim.lr", "batch.global_size", "optim.schedule"
KEEP, SEED = "checkpoint.keep_every", "seed"
IN_THE_FILE = {LENGTH: 16, RATE: 3e-3, BATCH: 2, SCHEDULE: "cosine"}
CHOICES = {LENGTH: [10, 16, 20, 24], RATE: [3e-3, 1e-3, 2e-3], BATCH: [2, 3], SCHEDULE: ["cosine", "constant"]}
PLANS = [{}, {}, {7: {BATCH: 5}}, {5: {RATE: 5e-4}, 9: {BATCH: 5}}]  # with values that nobody types
HORIZON = max(CHOICES[LENGTH]) + 1
EVERY, KEPT_EVERY, WARMUP = 2, 4, 2
_MODEL = {"vocab_size": 263, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}

_WITH_EXPERTS = {
    "model.config": _MODEL | {"model_type": "mixtral", "num_local_experts": 2, "num_key_value_heads": 1},
    "parallel": {"data": 2, "expert": 2},
    "moe": {"balance": "global", "balance_weight": 0.01},
}
_WITH_MUON_IN_FOUR_BITS = {
    "model.quantize": "nf4",
    "lora": {"rank": 2},
    "optim.kind": "muon",
    "optim.groups": [{"match": "*lora_B*", "lr_scale": 4}],
}
_LATER_TERMS = {13: {"objective.z_loss": 0.01, "optim.groups": [{"match": "*lora_A*", "weight_decay": 0}]}}
_EXTENSION = {11: {"parallel.context": 3, "memory.offload_activations": True, "model.config.rope_theta": 300.0}}


def rate(values, iteration):
    optim = Optim.model_construct(lr=values[RATE], schedule=values[SCHEDULE], warmup=WARMUP)
    return learning_rate(optim, iteration, values[LENGTH])


@dataclass
class Meant:
    """A run as its user thinks of it."""

    planned: dict  # the phases in the recipe's file
    values: list  # for each iteration, from 0 on, its value of each key
    seed: int = 0
    said: dict = field(default_factory=dict)  # by key, the value that was last typed and the iteration it was meant for
    trained: list = field(default_factory=list)  # up to the newest checkpoint: each iteration's seed, samples and rate
    kept: set = field(default_factory=set)
    keeps: bool = False
    reseeded_after: list = field(default_factory=list)  # the iterations after which the seed changed
    in_the_checkpoint: tuple = (0, ())  # the seed and those iterations

    def in_the_file(self, key, iteration):
        given = [each[key] for start, each in self.planned.items() if start <= iteration and key in each]
        return [IN_THE_FILE[key], *given][-1]

    def after(self, typed, from_the_file):
        """The rule: the past stays, and a value given anew holds until a planned phase sets its key."""
        new, first = copy.deepcopy(self), len(self.trained) + 1
        for key in IN_THE_FILE:
            is_new = key in typed and typed[key] != self.said.get(key, [None])[0]
            if is_new or (key in typed and from_the_file):
                new.said[key] = (typed[key], first) if is_new else self.said[key]
                new.hold(key, *new.said[key], from_the_file)
            elif key not in typed and from_the_file:
                new.said.pop(key, None)
                for n in range(first, HORIZON + 1):
                    new.values[n][key] = self.in_the_file(key, n)
        new.seed = typed.get(SEED, 0 if from_the_file else self.seed)
        new.keeps = KEEP in typed or (self.keeps and not from_the_file)
        seed, earlier = self.in_the_checkpoint
        new.reseeded_after = [*earlier, first - 1] if self.trained and new.seed != seed else list(earlier)
        past, length = new.values[1:first], {LENGTH: new.values[first][LENGTH]}
        bends_the_past = any(rate(each, n) != rate(each | length, n) for n, each in enumerate(past, 1))
        if len({each[LENGTH] for each in past}) == 1 and not bends_the_past:  # then it needs no phase
            new.values[1:first] = [each | length for each in past]
        return new

    def hold(self, key, value, since, from_the_file):
        ends = [start for start, each in self.planned.items() if start > since and key in each]
        if not from_the_file:  # the run's own recipe has lost any phase that a typed value outweighed
            ends = [start for start in ends if self.values[start][key] == self.planned[start][key]]
        for n in range(max(since, len(self.trained) + 1), HORIZON + 1):
            self.values[n][key] = value if n < min(ends, default=n + 1) else self.in_the_file(key, n)

    def course(self):
        """Of the iterations to come."""
        coming, n = [], len(self.trained) + 1
        consumed = self.trained[-1][1].stop if self.trained else 0
        while n <= (values := self.values[n])[LENGTH]:
            samples = range(consumed, consumed := consumed + values[BATCH])
            coming.append((self.seed, samples, rate(values, n)))
            n += 1
        return coming

    def needs_the_flag(self, earlier):
        n = len(self.trained) + 1
        changed = (
            self.values[n][key]
            not in (earlier.values[n][key], self.values[n - 1][key], self.planned.get(n, {}).get(key))
            for key in (RATE, BATCH, SCHEDULE)
        )
        return n > 1 and (any(changed) or self.seed not in (earlier.seed, self.in_the_checkpoint[0]))


@dataclass
class Folder:
    path: object
    meant: Meant
    typed: dict = field(default_factory=dict)  # what its user has on the command line, after the recipe's file
    saved: dict = field(default_factory=dict)  # by each checkpoint's iteration, the model as it was then


def course_of(prepared, first, last):
    plan = prepared.data.plan
    return [
        (
            prepared.recipe.seed,
            plan.phase(n).samples(n),
            learning_rate(prepared.recipe.at(n).optim, n, plan.phase(n).iterations),
        )
        for n in range(first, last + 1)
    ]


@contextlib.contextmanager
def started(recipe, accepted, log):
    """What a driver does before it starts ranks."""
    folder = RunFolder(Location.of(recipe.run.dir))
    recipe = with_parent_pinned(with_models_pinned(recipe, folder), folder)
    asked = PreparedRun.prepare(recipe, log, known=known_weights(recipe, folder))
    with RunLock(folder.location) as lock:
        yield Recorder(asked, folder, lock, log, print, accepted)


def start(recipe):
    with started(recipe, False, Log(quiet=True)) as recorder, recorder:
        return recorder


def commit(recorder, iteration, trained):
    file = recorder.folder.checkpoints.shard_file(iteration, 0, uuid.uuid4().hex)
    file.write(b"")
    shard = Shard(file.name, 0, (), zlib.crc32(repr(trained).encode()))
    about = recorder.prepared.about("fp32", iteration)
    recorder.checkpoints.commit(Progress(iteration, trained[-1][1].stop), [shard].copy, about)


class User:
    def __init__(self, seed, folder, corpus, rows):
        self.draw, self.folder, self.rows, self.said, self.tally = random.Random(seed), folder, rows, [], Counter()
        planned = self.draw.choice(PLANS)
        self.file = folder / "recipe.yaml"
        self.has_muon = seed % 5 == 3
        later = _LATER_TERMS if self.has_muon else {}
        recipe = recipe_of(corpus, planned | (_EXTENSION if seed % 4 == 1 else {}) | later)
        recipe = recipe.override(_WITH_MUON_IN_FOUR_BITS if self.has_muon else {})
        recipe = recipe.override(_WITH_EXPERTS if seed % 3 == 2 else {})
        self.file.write_text(json.dumps(recipe.model_dump(mode="json", exclude_defaults=True)))
        self.is_extended = seed % 4 == 1
        meant = Meant(planned, [])
        meant.values = [{key: meant.in_the_file(key, n) for key in IN_THE_FILE} for n in range(HORIZON + 1)]
        self.runs, self.names = [Folder(folder / "run0", meant, {KEEP: KEPT_EVERY})], iter(range(1, 99))

    def do(self, commands):
        self.start(self.runs[0], self.runs[0].typed, True)
        steps = {self.go_on: 2, self.change: 6, self.drop: 2, self.branch: 2, self.roll_back: 3, self.move: 1}
        for step in self.draw.choices(list(steps), list(steps.values()), k=commands - 1):
            step(self.draw.choice(self.runs))
            for run in self.runs:
                assert run.meant.kept <= set(RunFolder(Location.of(run.path)).checkpoints.iterations()), (
                    "a kept one went"
                )

    def go_on(self, run, changes=None):
        changes = changes or {}
        if self.draw.random() < 0.5:
            return self.start(run, run.typed | changes, True)
        return self.start(run, changes, False)

    def some_changes(self):
        keys = self.draw.sample([*CHOICES, LENGTH, RATE], self.draw.choice([1, 1, 2]))
        reseeded = {SEED: self.draw.choice([0, 4])} if self.draw.random() < 0.1 else {}
        return {key: self.draw.choice(CHOICES[key]) for key in keys} | reseeded

    def change(self, run):
        self.go_on(run, self.some_changes())

    def drop(self, run):
        dropped = self.draw.choice([*run.typed, KEEP])
        self.start(run, {key: value for key, value in run.typed.items() if key != dropped}, True)

    def branch(self, parent):
        if not (existing := RunFolder(Location.of(parent.path)).checkpoints.iterations()):
            return
        n, meant = self.draw.choice(existing), copy.deepcopy(parent.meant)
        if meant.reseeded_after and meant.reseeded_after[-1] >= n:
            return  # which seed its user means is a matter of taste
        meant.trained, meant.kept = meant.trained[:n], set()
        meant.said = {key: said for key, said in meant.said.items() if said[1] <= n + 1}
        run, changes = Folder(self.folder / f"run{next(self.names)}", meant, parent.typed), self.some_changes()
        from_the_file = self.draw.random() < 0.5
        if self.start(run, (parent.typed if from_the_file else {}) | changes, from_the_file, parent):
            self.runs.append(run)

    def roll_back(self, run):
        if not (existing := RunFolder(Location.of(run.path)).checkpoints.iterations()):
            return
        n, meant = self.draw.choice(existing), run.meant
        self.said.append(f"rollback {run.path.name} {n}")
        Run(run.path).rollback(n)
        if meant.reseeded_after and meant.reseeded_after[-1] >= n:  # no phase holds that, so all since is undone
            run.meant = copy.deepcopy(run.saved[n])
        run.meant.trained, run.meant.kept = meant.trained[:n], {each for each in meant.kept if each <= n}
        self.tally["rollbacks"] += 1
        self.check_the_replay(run)

    def move(self, run):
        """It may be another's parent."""
        if len(self.runs) > 1 and self.draw.random() < 0.5:
            self.said.append(f"rm -r {run.path.name}")
            shutil.rmtree(run.path)
            self.runs.remove(run)
        else:
            before, run.path = run.path, run.path.rename(self.folder / f"run{next(self.names)}")
            self.said.append(f"mv {before.name} {run.path.name}")
        self.tally["moves and removals"] += 1

    def start(self, run, typed, from_the_file, parent=None):
        """True if it trained."""
        typed = {
            key: value for key, value in typed.items() if key != SEED or not self.has_muon
        }  # it has frozen weights
        meant, done, accepted = run.meant.after(typed, from_the_file), len(run.meant.trained), self.draw.random() < 0.85
        words = [f"{key}={value}" for key, value in typed.items()]
        words += [f"run.from={parent.path}@{done}"] if parent else []
        words += [f"run.dir={run.path}"] if parent or from_the_file else []
        source, expected = self.file if from_the_file else (parent or run).path, meant.course()
        self.said.append(f"train {source} {' '.join(words)}{' --accept-changes' * accepted} (at {done})")
        with contextlib.ExitStack() as stack:
            try:
                recorder = stack.enter_context(started(Recipe.load(source, words), accepted, Log(quiet=True)))
            except InputError as error:
                self.said.append(f"  refused: {error}")
                same = (meant.values[done + 1], meant.seed) == (run.meant.values[done + 1], run.meant.seed)
                assert (parent and not expected) or not (accepted or same), "it was refused without a reason"
                self.tally["refusals"] += 1
                return False
            if recorder.complete:
                recorder.note_complete()
                assert not expected, "it did not train"
                self.tally["starts with nothing to do"] += 1
                return False
            assert accepted or parent or not meant.needs_the_flag(run.meant), "a change passed without the flag"
            with recorder:
                prepared = recorder.prepared
                got = course_of(prepared, done + 1, prepared.data.iterations)
                assert got == expected, "it trains something else"
                for n in range(done + 1, prepared.data.iterations + 1):
                    now = prepared.recipe.at(n).parallel.context, prepared.config_at(n).to_hf()["rope_theta"] == 300
                    assert now == ((3, True) if self.is_extended and n >= 11 else (1, False)), "it lost its extension"
                    own = prepared.recipe.at(n)
                    terms = own.objective.z_loss, [group.match[0] for group in own.optim.groups]
                    wanted = (0, []) if not self.has_muon else (0.01, ["*lora_A*"]) if n >= 13 else (0, ["*lora_B*"])
                    assert terms == wanted, "it lost its z-loss or its groups"
                rows = Samples(prepared.data.plan, prepared.data.root).train(got[0][1]).input_ids.tolist()
                assert rows == self.rows(meant.seed)[got[0][1].start : got[0][1].stop], "it reads other samples"
                run.meant, run.typed = meant, typed if from_the_file else run.typed | typed
                self.train(run, recorder, expected, done if parent else None)
        self.tally["branches" if parent else "starts"] += 1
        self.check_the_replay(run)
        return True

    def train(self, run, recorder, course, inherited):
        """To the end, or until a kill, which loses all since the last checkpoint."""
        meant, done = run.meant, len(run.meant.trained)
        last = min(done + self.draw.choice([0, 2, 2, 3, 4, 4, 6, 8, 99]), done + len(course))
        saved = [n for n in range(done + 1, last + 1) if n % EVERY == 0 or n == done + len(course)]
        whole = meant.trained + course
        for n in [inherited, *saved] if inherited else saved:
            meant.trained = whole[:n]
            meant.in_the_checkpoint = meant.seed, tuple(meant.reseeded_after)
            commit(recorder, n, meant.trained)
            meant.kept |= {n} if meant.keeps and n % KEPT_EVERY == 0 else set()
            run.saved[n] = copy.deepcopy(meant)
        self.tally["kills"] += last < done + len(course)
        self.said.append(f"  trained to {len(meant.trained)}")

    def check_the_replay(self, run):
        folder, meant = RunFolder(Location.of(run.path)), run.meant
        if folder.recipe.read().startswith(b"# This does not replay"):
            assert meant.reseeded_after, "recipe.yaml says without a reason that it does not replay"
        elif meant.trained:
            prepared = PreparedRun.prepare(folder.stored_recipe(), Log(quiet=True))
            assert course_of(prepared, 1, len(meant.trained)) == meant.trained, "recipe.yaml does not replay"


def recipe_of(corpus, planned):
    recipe = Recipe(
        model={"config": {"model_type": "llama", **_MODEL}, "tokenizer": "bytes"},
        data={"sources": [corpus], "seq_len": 8},
        optim={"warmup": WARMUP, "min_lr_ratio": 0.1},
        train={"iterations": 1},
        checkpoint={"every": EVERY, "keep": 2},
        track={"tensorboard": False},
    )
    return recipe.override(IN_THE_FILE | {"phases": [{"start": n, "set": each} for n, each in planned.items()]})


class Sequences:
    def __init__(self, folder):
        self._folder, self._corpus, self._rows = folder, folder / "corpus.txt", {}
        self._corpus.write_text("".join(f"document {n}\n" for n in range(101)))

    def _plain_rows(self, seed):
        """The samples of a run that nobody steers."""
        if seed not in self._rows:
            data = PreparedRun.prepare(recipe_of(self._corpus, {}).override({SEED: seed}), Log(quiet=True)).data
            self._rows[seed] = Samples(data.plan, data.root).train(range(5 * HORIZON)).input_ids.tolist()
        return self._rows[seed]

    def run(self, seed, commands):
        """Returns how often each thing happened."""
        (folder := self._folder / str(seed)).mkdir()
        user = User(seed, folder, self._corpus, self._plain_rows)
        try:
            user.do(commands)
        except Exception as error:
            story = "\n".join(user.said).replace(f"{folder}/", "")
            error.add_note(f"seed {seed}, with the phases {user.runs[0].meant.planned}:\n{story}")
            raise
        finally:
            shutil.rmtree(folder)
        return user.tally
