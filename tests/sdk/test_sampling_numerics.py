"""`Trainer.sample` and `extend` on real ranks without Ray, against Transformers and `score`."""

import pytest
import torch

from packtrain import InputError
from packtrain.sampling.weight_stream import WeightsUnavailable
from packtrain_models.boxes import Box
from tests.support import reference
from tests.support.bare_trainer import BareTrainer
from tests.support.rollouts import rollouts
from tests.support.sampling import VLLM_PYTHON, WITH_VLLM, LocalSampler, answer_of, largest_gap, plain_greedy
from tests.support.tiny_models import MODELS

PROMPTS = [[5], list(range(30, 47)), [7, 7, 200]]
LORA = {"rank": 3, "alpha": 7}
# vLLM's attention on a CPU takes only some sizes of head.
FOR_VLLM = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}


@pytest.fixture
def loop_recipe(make_recipe, odd_llama):
    base = {"model": {"source": odd_llama, "tokenizer": "bytes"}, "data": {"seq_len": 61}, "train": {"device": "cpu"}}
    return lambda **more: make_recipe(**base | {"objective": "policy", "batch": {"micro_size": 1}} | more)


def check_sampling_after_steps(bare, recipe, tolerance=1e-4):
    initial = reference.load(recipe.model.source)
    with BareTrainer(bare, recipe) as trainer, LocalSampler(trainer) as sampler:
        for step in range(3):
            weights = dict(trainer.weights())
            tied = initial.config.tie_word_embeddings and "lm_head.weight" not in weights
            config = type(initial.config).from_dict(initial.config.to_dict() | {"tie_word_embeddings": tied})
            served = type(initial).from_pretrained(
                None, config=config, state_dict=weights, experts_implementation="eager"
            )
            greedy = [each for (each,) in trainer.sample(PROMPTS, max_tokens=11, temperature=0)]
            assert list(map(answer_of, greedy)) == [plain_greedy(served, prompt, 11) for prompt in PROMPTS]
            drawn = [each for group in trainer.sample(PROMPTS, n=3, max_tokens=7, temperature=0.7) for each in group]
            assert {each["iteration"] for each in (*greedy, *drawn)} == {step}
            gap = max(
                largest_gap(greedy, trainer.score(greedy)), largest_gap(drawn, trainer.score(drawn, temperature=0.7))
            )
            print(f"after {step} steps, the largest gap to `score` is {gap:.2g}")
            assert gap < tolerance
            trainer.step([each | {"advantages": n % 3 - 1.0} for n, each in enumerate(drawn)], lr=0.02)
        # The steps were large enough for stale weights to show.
        assert largest_gap(drawn, trainer.score(drawn, temperature=0.7)) > 0.03
        table = trainer._requests.prepared.config.parameters
    sent = sum(spec.size for spec in table.values() if not spec.is_frozen)
    if recipe.sampler.engine == "vllm" and not recipe.lora and initial.config.tie_word_embeddings:
        sent += table["model.embed_tokens.weight"].size  # on a CPU it gets them as its output layer too
    assert sampler.received == [4 * sent] * 3


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"parallel": {"tensor": 2}, "lora": LORA}),
        pytest.param("smollm2", {"parallel": {"data": 3, "zero": 3}}, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {"parallel": {"data": 2, "expert": 2}, "lora": LORA}, marks=pytest.mark.slow),
        *(
            pytest.param(*each, marks=pytest.mark.soak)
            for each in [
                ("smollm2", {"parallel": {"pipeline": 2, "tensor": 2}}),
                ("llama", {"parallel": {"data": 2, "zero": 3}, "lora": LORA}),
                ("mixtral", {"parallel": {"data": 2, "expert": 2}}),
                ("smollm2", {"lora": LORA | {"targets": ["all", "embed_tokens", "lm_head"]}}),
                ("smollm2", {"lora": LORA | {"modules_to_save": ["norm"]}, "model__add_tokens": ["<tool>"]}),
                ("aligned", {"lora": LORA, "model__quantize": "nf4"}),
                ("llama", {"model__freeze": ["*layers.0*"], "memory": {"offload": True}}),
                ("llama", {"parallel": {"tensor": 2}, "train__exact": True}),
                ("gpt2", {"lora": LORA}),
            ]
        ),
    ],
)
def test_rollouts_follow_the_weights_and_only_what_trains_is_sent(bare, loop_recipe, tmp_path, name, settings):
    folder = reference.make_model(tmp_path, MODELS[name])
    check_sampling_after_steps(bare, loop_recipe(model__source=folder, **settings))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("smollm2", {"parallel": {"tensor": 2}}, marks=WITH_VLLM),
        pytest.param("llama", {"parallel": {"data": 2, "zero": 3}, "lora": LORA}, marks=WITH_VLLM),
        pytest.param("qwen3", {"lora": LORA | {"modules_to_save": ["norm"]}}, marks=WITH_VLLM),
    ],
)
def test_vllm_follows_the_weights_too(bare, loop_recipe, tmp_path, name, settings):
    folder = reference.make_model(tmp_path, MODELS[name] | FOR_VLLM)
    sampler = {"engine": "vllm", "python": VLLM_PYTHON}
    check_sampling_after_steps(bare, loop_recipe(model__source=folder, sampler=sampler, **settings), tolerance=1e-3)


def test_a_missing_vllm_is_named_with_its_fix(bare, loop_recipe):
    recipe = loop_recipe(sampler={"engine": "vllm", "python": "/no/such/python"})
    with (
        BareTrainer(bare, recipe) as trainer,
        pytest.raises(InputError, match=r"sampler\.python /no/such/python cannot"),
    ):
        LocalSampler(trainer)


def test_prompts_episodes_seeds_and_bad_calls(bare, loop_recipe):
    with BareTrainer(bare, loop_recipe()) as trainer, LocalSampler(trainer) as sampler:

        def prompt_of(given):
            ((rollout,),) = trainer.sample([given], max_tokens=1)
            return bytes(min(each, 255) for each in rollout["input_ids"][:-1]).replace(b"\xff", b"|")

        question = [{"role": "user", "content": "2+2"}]
        assert prompt_of("2+2") == prompt_of(torch.tensor([50, 43, 50])) == prompt_of({"input_ids": [50, 43, 50]})
        assert prompt_of(question) == prompt_of({"question": "2+2", "answer": "4"}) == b"user: 2+2|assistant: "
        assert prompt_of({"system": "Add.", "prompt": "2+2"}) == b"system: Add.|user: 2+2|assistant: "

        # Random bytes are no valid text, so decoding and tokenising them again would change them.
        ((first,),) = trainer.sample([question], max_tokens=5, seed=1)
        assert list(first["text"].encode()) != answer_of(first) and not first["finished"]
        reply = [256, *b"user: and?", 256, *b"assistant: "]
        ((second,),) = trainer.sample([trainer.extend(first, [{"role": "user", "content": "and?"}])], max_tokens=3)
        assert second["input_ids"][:-3] == first["input_ids"] + reply
        assert second["loss_mask"] == first["loss_mask"] + [0] * len(reply) + [1] * 3
        assert largest_gap([second], trainer.score([second])) < 1e-4
        ended = {"input_ids": [1, 256], "loss_mask": [0, 1], "logprobs": [0.0, -1.0]}
        assert trainer.extend(ended, {"role": "user", "content": "and?"})["input_ids"] == [1, *reply]
        assert trainer.extend(ended, "ok")["input_ids"] == [1, 256, *b"ok"]

        def answers(prompts, **options):
            return [list(map(answer_of, group)) for group in trainer.sample(prompts, 2, max_tokens=5, **options)]

        once, twice = answers(["a", "a"], seed=3)
        assert once != twice and answers(["b", "a"], seed=3)[1] == once and answers(["a"]) != answers(["a"])
        ((longest,),) = trainer.sample([[1] * 59], stop=[])
        assert (len(longest["input_ids"]), trainer.sample([])) == (61, [])

        for prompts, options, message in [
            ("text", {}, "must be a list"),
            (["a", ""], {}, "prompt 1: it has no tokens"),
            ([[1] * 61], {}, "prompt 0: its 61 tokens leave no room"),
            ([[263]], {}, "token id 263"),
            ([[1.5]], {}, "give text, a list of token ids"),
            ([{"answer": "4"}], {}, "there is no prompt"),
            ([[*question, {"role": "assistant", "content": "4"}]], {}, "last message is the assistant's"),
            ([first | {"input_ids": [1]}], {}, "use `Trainer.extend`"),
            (["a"], {"n": 0}, "n is 0"),
            (["a"], {"max_tokens": 0}, "max_tokens is 0"),
            (["a"], {"temperature": -1}, "temperature is -1"),
            (["a"], {"stop": [""]}, "stop is"),
        ]:
            with pytest.raises(InputError, match=message):
                trainer.sample(prompts, **options)
        for options, message in [({"lr": -1}, "lr is -1"), ({"metrics": {"a": "b"}}, "metric a is a str")]:
            with pytest.raises(InputError, match=message):
                trainer.step(rollouts(0, 1), **options)

        with sampler.reader() as reader:  # a rank refuses to go on with an iteration's weights after the next step
            reader.read("model.norm.weight", whole := Box.whole((54,)))
            record = trainer.step(
                [second | {"advantages": 1}], lr=1e-3, metrics={"a": torch.tensor(2), "b": float("nan")}
            )
            with pytest.raises(WeightsUnavailable, match="no longer have the weights of iteration 0"):
                reader.read("model.norm.weight", whole)
        assert (record["lr"], record["metrics"], record["trained_tokens"]) == (1e-3, {"a": 2, "b": None}, 8)
