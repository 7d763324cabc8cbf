"""A fast path that fails its trial costs speed, and neither the run nor its result."""

import itertools

import pytest
import torch

from packtrain import RunError
from packtrain.layout.ranks import Layout
from packtrain.metrics.log import Log
from packtrain.model.trained import trained_config
from packtrain.node.messages import Notice
from packtrain.node.optional_kernels import attention_advice
from packtrain.preparation.launch_plans import LaunchPlanner, memory_warnings
from packtrain.preparation.prepared_run import PreparedRun
from packtrain_models import trials
from packtrain_models.devices.fast_paths import ANY_FLASH, PLAIN, FastPath
from tests.support import reference
from tests.support.plain_training import assert_trains_like
from tests.support.tiny_models import MODELS

ENTRIES = "tests.support.entries:"


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return reference.make_model(tmp_path_factory.mktemp("mixtral"), MODELS["mixtral"])


@pytest.mark.parametrize(
    ("fault", "of_torchs", "of_packtrains", "used"),
    [
        ("raises", "differ from the plain implementation's by 1%", "illegal memory access", PLAIN),
        ("none", None, "illegal memory access", {FastPath.TORCH_GROUPED}),
        pytest.param("crashes", "did not finish in 15 s", "was killed by SIGSEGV", PLAIN, marks=pytest.mark.slow),
    ],
    ids=["one is wrong and one raises", "one passes", "one hangs and one crashes"],
)
def test_a_planted_kernel_is_named_and_the_run_is_right(
    bare, make_recipe, mixtral, fault, of_torchs, of_packtrains, used
):
    recipe = make_recipe(model={"source": mixtral, "tokenizer": "bytes"}, train__iterations=2)
    result = bare.train(recipe, entry=ENTRIES + "with_planted_kernels", attempt=fault)
    notices = [each for each in result.others if isinstance(each, Notice)]
    causes = {"torch's grouped": of_torchs, "Packtrain's grouped": of_packtrains}
    for notice, (name, cause) in zip(notices, ((name, cause) for name, cause in causes.items() if cause), strict=True):
        assert (notice.event, notice.text.startswith(name), cause in notice.text) == ("kernel_refused", True, True)
    assert [each for each in result.others if isinstance(each, frozenset)] == [used] * 2
    assert_trains_like(reference.load(mixtral), result)


def test_the_ranks_of_an_exact_run_use_only_what_has_passed_on_all_of_them(bare, make_recipe):
    recipe = make_recipe(model__config=MODELS["mixtral"], parallel__data=2, train__exact=True, train__iterations=1)
    result = bare.train(recipe, entry=ENTRIES + "with_a_fast_path_on_the_first_rank_only")
    assert [each for each in result.others if isinstance(each, frozenset)] == [PLAIN] * 2


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("aligned", {*ANY_FLASH, FastPath.CUDNN}),
        ("gemma2", {FastPath.FLEX}),
        ("gpt_oss", {*ANY_FLASH, FastPath.TORCH_GROUPED, FastPath.TRITON_GROUPED}),
        ("qwen3_5_text", {*ANY_FLASH, FastPath.CUDNN, FastPath.FLA}),
        ("bloom", set()),
    ],
)
def test_a_model_gets_a_trial_of_each_fast_path_that_it_can_use(make_recipe, name, paths):
    workloads = trials.workloads(trained_config(make_recipe(model__config=MODELS[name])))
    assert workloads.keys() == paths
    for path, workload in ((path, each) for path, own in workloads.items() for each in own):
        # A CPU has none of these kernels, so this shows that rounding to bf16 alone fails no trial.
        tried = FastPath.FLASH_2 if path is FastPath.FLA else path
        assert trials.problem_with(tried, workload, torch.device("cpu"), torch.bfloat16) is None


def test_a_kernel_that_is_right_but_does_not_repeat_its_bits_fails_only_in_exact_mode():
    calls = itertools.count()

    def workload(on):
        return [on.random(7) * (1 + 1e-6 * next(calls))]

    usual, exact = (
        trials.problem_with(FastPath.FLA, workload, torch.device("cpu"), torch.float32, each) for each in (False, True)
    )
    assert (usual, "other bits" in exact) == (None, True)


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["pipeline", "context", "expert"])
def test_a_peer_that_only_an_all_reduce_reaches_is_named_before_the_first_iteration(bare, make_recipe, axis):
    parallel = {axis: 2} | ({"data": 2} if axis == "expert" else {})
    recipe = make_recipe(model__config=MODELS["mixtral"], parallel=parallel)
    with pytest.raises(RunError, match=rf"the {axis} group did not connect \(no answer in 3 s\). Its nodes are local"):
        bare.train(recipe, entry=ENTRIES + "cannot_reach_a_peer_directly")


def test_a_card_without_flash_attention_gets_smaller_micro_batches(make_recipe):
    model = {"preset": "llama3.2-1b", "tokenizer": "bytes"}
    recipe = make_recipe(model=model, lora={}, data__seq_len=1024, batch={"global_size": 720}, train__device="cuda")
    prepared = PreparedRun.prepare(recipe, Log(quiet=True))
    t4, l4 = (LaunchPlanner(prepared, "cuda", "fp16").plan(Layout(), 15 << 30, capability=each) for each in (7, 8))
    assert t4.micro_size(1) < l4.micro_size(1)
    assert not list(memory_warnings(t4, 1, 15 << 30))


@pytest.mark.parametrize(
    ("major", "packages", "torch_version", "advice"),
    [
        (8, [], "2.13.0", None),
        (9, [], "2.13.0", "build FlashAttention-3"),
        (9, ["FlashAttention-3"], "2.13.0", None),
        (10, [], "2.14.1+cu130", "flash-attn-4"),
        (10, ["FlashAttention-4"], "2.13.0+cu130", "torch 2.14 or later"),
        (10, ["FlashAttention-4"], "2.14.1", None),
    ],
)
def test_doctor_says_which_attention_package_a_card_needs(major, packages, torch_version, advice):
    card = {"name": "card", "capability": [major, 0]}
    found = attention_advice({"gpus": [card], "kernel_packages": packages, "packages": {"torch": torch_version}})
    assert advice in found[1] if advice else found is None
