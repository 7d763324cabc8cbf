"""Running a case: training it beside one rank and Transformers, or tracing it for a GPU."""

import shutil
import tempfile
import warnings
from pathlib import Path

import torch
import yaml

from packtrain import InputError, Recipe
from packtrain.data.steps.reading import read_rows
from packtrain.layout.gpus import named_gpu
from packtrain.layout.memory import BYTES_PER_VALUE, is_plainly_small, micro_size, most_deferred
from packtrain.layout.ranks import Layout
from packtrain.metrics.log import Log
from packtrain.model.trained import trained_config
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.paths import shipped_folder
from packtrain.tools.plan.trace import tracing
from tests.support import reference
from tests.support.combinations.cases import training_case
from tests.support.combinations.covering import broken_rules
from tests.support.combinations.exact_pairs import cases_of
from tests.support.combinations.features import PLAINEST
from tests.support.combinations.plain_run import PlainRun, samples_of_a_file, samples_of_a_step

_ENTRIES = {
    "usual": "uncompiled",
    "as on a GPU": "uncompiled_as_on_cuda",
    "in tiles": "uncompiled_in_small_pieces",
    "in tiles as on a GPU": "uncompiled_in_small_pieces_as_on_cuda",
}
_EXACT_ENTRIES = {
    "in tiles": "tests.support.exact_entries:in_two_tiles",
    "in tiles as on a GPU": "tests.support.exact_entries:in_two_tiles_as_on_cuda",
}
_FIELDS = ("loss", "grad_norm", "balance_loss", "validation_loss")


def _entry(work, recipe):
    if recipe.train.exact and work in _EXACT_ENTRIES:
        return _EXACT_ENTRIES[work]
    return f"tests.support.entries:{_ENTRIES[work]}"


def unexpected_waits(trace, recipe, gpu):
    """Return how often the host waits for the device in an iteration without one of the known reasons. It must be 1."""
    has_grouped_products = gpu.capability >= 8 and recipe.train.precision != "fp32"
    known = {
        "ExpertGroup.": recipe.parallel.expert > 1,  # for the sizes of the experts' all-to-all
        "_AllExperts.": not has_grouped_products,  # for the experts' counts
        **dict.fromkeys(
            ("Gathering.", "WholeUpdates."), recipe.memory.offload
        ),  # for each tensor that is updated whole
    }
    places = tuple(place for place, applies in known.items() if applies)
    return sum(each["count"] for each in trace["waits"] if not each["place"].startswith(places))


class Checker:
    def __init__(self, bare, workspace):
        self._bare = bare
        self.workspace = workspace

    def check_draw(self, draw, make=training_case):
        """Raise an AssertionError that prints the simplest recipe with which the draw still fails, if it does."""
        if (failure := self._failure(draw, make)) is None:
            return
        for name, plainest in [*PLAINEST.items()][::-1] * 2:  # a second pass drops what a dropped value needed
            simpler = draw | {name: plainest}
            if simpler != draw and not broken_rules(simpler) and (found := self._failure(simpler, make)):
                draw, failure = simpler, found
        raise AssertionError(f"this recipe fails:\n\n{make(draw, self.workspace)}\n{failure}") from failure

    def _failure(self, draw, make):
        case = make(draw, self.workspace)
        try:
            if case:
                self.check(case)
        except Exception as error:
            return error
        return None

    def check_refusal(self, draw):
        """The draw breaks a rule, so Packtrain must refuse it before any rank starts, and name a key."""
        case = training_case(draw, self.workspace)
        try:
            PreparedRun.prepare(self._recipe(case, self.workspace.folder / "refused"), Log(quiet=True))
        except InputError as error:
            assert any(rule.refusal in str(error) for rule in broken_rules(draw)), f"{error}\n\n{case}"
        else:
            raise AssertionError(f"this recipe is not refused:\n\n{case}")

    def check(self, case):
        """Returns the trace, or for a training case the largest error as a share of its tolerance."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return self._trace(case) if case.gpu else self._train(case)

    def check_exact_pair(self, pair):
        """Train an exact draw at both of its layouts, and raise unless all bits agree. Returns the digests."""
        cases = cases_of(pair, self.workspace)
        with warnings.catch_warnings(), tempfile.TemporaryDirectory(dir=self.workspace.folder) as scratch:
            warnings.simplefilter("ignore")
            recipes = [self._recipe(case, Path(scratch) / str(number)) for number, case in enumerate(cases)]
            steps = self._steps(cases[0], recipes[0])
            entry = _entry(cases[0].work, recipes[0])
            first, second = (self._bare.train(recipe, entry=entry, steps=steps).records for recipe in recipes)
        for ours, theirs in zip(first, second, strict=True):
            differing = {key: (ours.get(key), theirs.get(key)) for key in (*_FIELDS, "digest")}
            differing = {key: both for key, both in differing.items() if repr(both[0]) != repr(both[1])}
            assert not differing, f"iteration {ours['iteration']} has {differing} in:\n\n{cases[0]}\nand:\n\n{cases[1]}"
        return [record["digest"] for record in first]

    def _recipe(self, case, folder):
        sections = self.workspace.resolved(case.recipe)
        if "path" in sections.get("objective", {}):
            sections["objective"]["path"] = str(shipped_folder())
        (file := self.workspace.folder / "case.yaml").write_text(
            yaml.safe_dump(sections | {"run": {"dir": str(folder)}})
        )
        return Recipe.load(file)

    def _trace(self, case):
        recipe = self._recipe(case, self.workspace.folder / "traced")
        config = trained_config(recipe)
        added = len(recipe.model.add_tokens + recipe.model.reset_tokens)
        first = config.vocab_size - (added if added < 3 else 0)  # a few fit in spare rows
        config = trained_config(recipe, tuple(range(first, first + added)))
        layout = Layout.of(recipe.parallel, recipe.parallel.replicas[1])
        gpu, precision = named_gpu(case.gpu), recipe.train.precision
        with_room = ("cuda", BYTES_PER_VALUE[precision], 1 << 50)
        micro = micro_size(recipe, config, layout, *with_room, capability=gpu.capability)
        deferred = most_deferred(recipe, config, layout, micro, *with_room, capability=gpu.capability)
        every_rank = layout.world_size <= 4
        trace = tracing.trace(recipe, config, layout, micro, precision, gpu, self._bare.server, deferred, every_rank)
        assert (trace["problems"], unexpected_waits(trace, recipe, gpu)) == ([], 1), (trace["problems"], trace["waits"])
        assert not is_plainly_small(recipe, config, layout, micro, trace["peak_bytes"])
        return trace

    def _train(self, case):
        scratch = Path(tempfile.mkdtemp(dir=self.workspace.folder))
        try:
            recipe = self._recipe(case, scratch / "run")
            plainest = {"parallel": {}, "memory": {}, "phases": [], "batch.micro_size": 1, "run.dir": scratch / "alone"}
            alone = recipe.override(plainest | {"train.exact": False, "train.compile": False})
            steps = self._steps(case, alone)
            expected, of_one_rank = self._outcome(alone, "usual", steps)
            plain = PlainRun(expected)
            by_transformers = [
                plain.iterate(
                    samples_of_a_step(steps[n]) if steps else samples_of_a_file(expected, n + 1), recipe.optim.lr
                )
                for n in range(recipe.train.iterations)
            ]
            errors = [_compare("one rank", of_one_rank, "Transformers", (by_transformers, plain.state()))]
            errors.append(_compare("the layout", self._outcome(recipe, case.work, steps)[1], "one rank", of_one_rank))
            return max(errors)
        finally:
            shutil.rmtree(scratch)

    def _steps(self, case, recipe):
        if not case.steps:
            return None
        prepared = PreparedRun.prepare(recipe, Log(quiet=True))
        records, size = self.workspace.records(case.steps), recipe.batch.global_size
        batches = (records[n * size : (n + 1) * size] for n in range(recipe.train.iterations))
        steps = [read_rows(each, prepared.data.codec, prepared.objective).rows for each in batches]
        if recipe.objective.kind in ("dpo", "kto"):
            return [PlainRun(prepared).with_initial_scores(rows) for rows in steps]
        return steps

    def _outcome(self, recipe, work, steps):
        """Train through all phases. Returns the prepared run, and its records with its exported tensors."""
        records, checkpoint = [], None
        while len(records) < recipe.train.iterations:
            result, run = self._bare.run(recipe, checkpoint, _entry(work, recipe), steps=steps)
            records, checkpoint = records + result.records, result.checkpoints[max(result.checkpoints)]
        load = reference.load_classifier if recipe.objective.kind == "reward" else reference.load
        exported = load(run.export(Path(recipe.run.dir).with_suffix(".export")))
        return result.prepared, (records, exported.state_dict())


def _compare(name, outcome, other_name, expected):
    """Return the largest error as a share of its tolerance, or raise if that is above 1."""
    shares = {}
    for number, (record, wanted) in enumerate(zip(outcome[0], expected[0], strict=True), 1):
        for key in (key for key in _FIELDS if wanted.get(key) is not None):
            # A policy's loss is a sum of terms of either sign, each about 1, and 1e-6 is the rounding of those.
            what = f"{key} of iteration {number} ({record[key]:.6g} against {wanted[key]:.6g})"
            shares[what] = abs(record[key] - wanted[key]) / (1e-6 * (key != "grad_norm") + 1e-4 * abs(wanted[key]) or 1)
    assert outcome[1].keys() == expected[1].keys(), f"{name} exports {outcome[1].keys() ^ expected[1].keys()}"
    for key, wanted in expected[1].items():
        error = (outcome[1][key] - wanted).abs() / (2e-5 + 1e-4 * wanted.abs())
        shares[f"the exported {key}"] = torch.nan_to_num(error, nan=torch.inf).max().item()
    if wrong := [what for what, share in shares.items() if not share <= 1]:
        raise AssertionError(
            f"{name} differs from {other_name} in the {wrong[0].removeprefix('the ')}, and {len(wrong) - 1} more"
        )
    return max(shares.values())
