"""A sampler's answers against Transformers' model without a cache, padding or a batch."""

import collections
import contextlib

import pytest
import torch

from packtrain.data.step_source import TrainerSource
from packtrain.metrics.log import Log
from packtrain.model.exported import reader_of
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.sampling import transformers_engine
from packtrain.sampling.jobs import Job, seeds_for
from tests.support import reference
from tests.support.image_models import shrunk_whole_model
from tests.support.other_models import shrunk
from tests.support.rollouts import plain_scores
from tests.support.sampling import plain_greedy, sampler_of
from tests.support.tiny_models import MODELS

PROMPTS = [(5,), tuple(range(30, 47)), (7, 7, 200), tuple(range(100, 111)), (7, 7, 200)]
ENDS = frozenset(range(0, 263, 11))  # so that answers end at many different lengths


@contextlib.contextmanager
def loaded(make_recipe, **model):
    recipe = make_recipe(model=model | {"tokenizer": "bytes"}, data={"seq_len": 37}, train={})
    prepared = PreparedRun.prepare(recipe, Log(quiet=True), source=TrainerSource())
    with contextlib.closing(sampler_of(prepared)) as sampler:
        sampler.load(reader_of(prepared.config, 0, prepared.weights, None))
        yield sampler


@pytest.fixture(scope="module")
def sampler(make_recipe, odd_llama):
    with loaded(make_recipe, source=odd_llama) as sampler:
        yield sampler


def check_against_the_plain_model(sampler, model):
    jobs = [Job(prompt, 13 - 2 * n, ENDS) for n, prompt in enumerate(PROMPTS)]
    jobs += [Job(prompt, 11, ENDS, temperature=0.7, seeds=seeds_for(3, n)) for n, prompt in enumerate(PROMPTS)]
    for job, answers in zip(jobs, sampler.generate(jobs), strict=True):
        assert len(answers) == len(job.seeds)
        for tokens, logprobs, finished in answers:
            assert finished == (tokens[-1] in ENDS) and ENDS.isdisjoint(tokens[:-1])
            assert finished or len(tokens) == job.max_tokens
            assert job.temperature or tokens == plain_greedy(model, job.prompt, job.max_tokens, ENDS)
            (expected,) = plain_scores(model, [{"input_ids": [*job.prompt, *tokens]}], job.temperature or 1)
            assert logprobs == pytest.approx(expected[len(job.prompt) :], abs=1e-4)


def test_answers_and_their_log_probabilities_are_those_of_the_plain_model(sampler, odd_llama):
    check_against_the_plain_model(sampler, reference.load(odd_llama))


_NOT_DRAWN = {"llama", "phi3", "listed_experts"}  # LongRoPE's factors depend on a sequence's final length


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in ("gemma3", "qwen3_moe", "gpt2") else pytest.mark.soak)
        for name in MODELS
        if name not in _NOT_DRAWN
    ],
)
def test_each_kind_of_model_samples_as_its_plain_form_does(make_recipe, tmp_path, name):
    folder = reference.make_model(tmp_path, MODELS[name])
    with loaded(make_recipe, source=folder) as sampler:
        check_against_the_plain_model(sampler, reference.load(folder))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl", "granite_docling"])
def test_the_text_model_of_an_image_text_model_samples_as_the_whole_does(make_recipe, tmp_path, name):
    whole = shrunk_whole_model(tmp_path, name)
    with loaded(make_recipe, source=tmp_path) as sampler:
        check_against_the_plain_model(sampler, whole)


@pytest.mark.slow
def test_unaligned_experts_that_transformers_computes_itself_are_sampled_too(make_recipe):
    settings = shrunk("muse_spark_text", layers=2) | {"moe_intermediate_size": 23}  # its experts end in a norm
    with loaded(make_recipe, config=settings) as sampler:
        check_against_the_plain_model(sampler, sampler._engine._network)


# With a cache, Falcon Mamba fails on a padded batch, and GIT gives it other log-probabilities.
@pytest.mark.slow
@pytest.mark.parametrize(("name", "has_a_cache"), [("falcon_mamba", False), ("git", False), ("qwen3_5_text", True)])
def test_a_model_whose_cache_is_unsound_samples_without_it(make_recipe, tmp_path, name, has_a_cache):
    folder = reference.make_model(tmp_path, MODELS.get(name) or shrunk(name, layers=2))
    with loaded(make_recipe, source=folder) as sampler:
        assert sampler.engine == ("Transformers" if has_a_cache else "Transformers without a KV cache")
        check_against_the_plain_model(sampler, reference.load(folder))


def test_an_answer_depends_on_its_seed_and_not_on_its_batch(sampler, monkeypatch):
    jobs = [Job(prompt, 9, ENDS, temperature=1.0, seeds=seeds_for(3, n)) for n, prompt in enumerate(PROMPTS)]

    def tokens(some):
        return [answer.tokens for answers in sampler.generate(some) for answer in answers]

    together = tokens(jobs)
    assert len(set(map(tuple, together))) == len(together)
    monkeypatch.setattr(transformers_engine, "_MOST_ROWS", 2)
    assert [each for job in jobs for each in tokens([job])] == together


def test_tokens_are_drawn_with_the_models_probabilities(sampler, odd_llama):
    count, temperature = 4000, 0.1
    (answers,) = sampler.generate([Job(PROMPTS[2], 1, ENDS, temperature=temperature, seeds=seeds_for(count))])
    drawn = collections.Counter(answer.tokens[0] for answer in answers)
    with torch.no_grad():
        expected = (reference.load(odd_llama)(torch.tensor([PROMPTS[2]])).logits[0, -1] / temperature).softmax(0)
    assert 0.05 < expected.max() < 0.9
    for token, share in enumerate(expected.tolist()):
        assert abs(drawn[token] - count * share) < 5 * (count * share) ** 0.5 + 2


def test_a_prompt_is_computed_once_and_a_finished_answer_no_longer(sampler):
    shapes = []
    embeddings = sampler._engine._network.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, inputs, __: shapes.append(tuple(inputs[0].shape))):
        (answers,) = sampler.generate([Job(PROMPTS[1], 19, ENDS, temperature=1.0, seeds=seeds_for(7))])
    assert shapes[0] == (1, len(PROMPTS[1]))
    assert sum(rows * length for rows, length in shapes[1:]) == sum(len(each.tokens) - 1 for each in answers)


def test_a_stop_text_ends_an_answer_at_the_token_that_completes_it(sampler):
    free = Job(PROMPTS[1], 19, frozenset(), temperature=1.0, seeds=seeds_for(16))
    tokens, at = next(
        (each.tokens, at)
        for each in sampler.generate([free])[0]
        for at in range(2, 17)
        if max(each.tokens[at : at + 2]) < 128
    )
    stop = bytes(tokens[at : at + 2]).decode()
    job = Job(free.prompt, 19, frozenset(), (stop,), 1.0, free.seeds)
    (stopped,) = (each for each in sampler.generate([job])[0] if each.tokens[:2] == tokens[:2])
    assert (stopped.tokens, stopped.finished) == (tokens[: at + 2], True)
    tokenizer = sampler._engine._tokenizer
    assert job.text_of(stopped.tokens, tokenizer) == tokenizer.decode(tokens[:at], skip_special_tokens=False)


def test_nothing_is_generated_after_an_update_that_was_cut_short(make_recipe, odd_llama):
    def read(name, box):
        if "layers.1" in name:
            raise ConnectionError
        return torch.zeros(box.shape).numpy()

    with loaded(make_recipe, source=odd_llama) as sampler:
        with pytest.raises(ConnectionError):
            sampler.load(read)
        with pytest.raises(RuntimeError, match="did not complete"):
            sampler.generate([Job((1,), 1, ENDS)])
