"""`generate` with many prompts, against Transformers with one prompt at a time."""

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GenerationConfig, GenerationMixin, PreTrainedTokenizerFast

from packtrain.tools import generate
from tests.support import reference
from tests.support.tiny_models import MODELS

PROMPTS = [[5], list(range(30, 47)), [7, 7, 200], list(range(100, 111)), [9, 8], list(range(150, 181)), [7, 7, 200]]
# Answers end at many lengths, and the padding after them is no special token, so decoding would keep it.
ENDING = {"eos_token_id": list(range(0, 263, 11)), "pad_token_id": 1}


def as_text(ids):
    return " ".join(map(str, ids))


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes = []
    original = GenerationMixin.generate

    def counted(self, input_ids, **settings):
        sizes.append(len(input_ids))
        return original(self, input_ids=input_ids, **settings)

    monkeypatch.setattr(GenerationMixin, "generate", counted)
    return sizes


@pytest.mark.parametrize(
    ("name", "settings", "temperature", "expected_sizes"),
    [
        ("llama", {}, 0, [3, 2, 2]),
        ("mistral", {"repetition_penalty": 1.7}, 0, [3, 2, 2]),
        ("llama", {}, 0.8, [1] * 7),
        ("llama", {"min_length": 13}, 0, [1] * 7),
        ("phi3", {}, 0, [1] * 7),
        pytest.param("gemma3", {}, 0, [3, 2, 2], marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {}, 0, [3, 2, 2], marks=pytest.mark.slow),
        pytest.param("gemma2", {}, 0, [1] * 7, marks=pytest.mark.slow),
        pytest.param("nemotron_h", {}, 0, [1] * 7, marks=pytest.mark.slow),
    ],
)
def test_each_prompt_gets_the_answer_that_it_would_get_alone(
    tmp_path, monkeypatch, batch_sizes, name, settings, temperature, expected_sizes
):
    folder = reference.make_model(tmp_path / "model", MODELS[name] | {"initializer_range": 0.3})
    GenerationConfig(**ENDING, **settings).save_pretrained(folder)
    numbers = Tokenizer(models.WordLevel({str(n): n for n in range(263)}, unk_token="2"))
    numbers.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=numbers).save_pretrained(folder)
    monkeypatch.setattr(generate, "_MOST_PROMPTS", 3)
    monkeypatch.setattr(generate, "_MOST_TOKENS", 100)  # three prompts fit, unless the longest is among them

    answers = list(generate.generate_each(str(folder), [as_text(ids) for ids in PROMPTS], 13, temperature, 5, False))
    assert batch_sizes == expected_sizes

    model = reference.load(folder)
    model.set_attn_implementation("eager")  # the fused attention would leave out Gemma 2's cap
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {}
    for ids, answer in zip(PROMPTS, answers, strict=True):
        torch.manual_seed(5)
        prompt = torch.tensor([ids])
        alone = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=13, **sampling)
        assert answer == as_text(alone[0, len(ids) :].tolist())
    assert len({len(answer.split()) for answer in answers}) > 1
