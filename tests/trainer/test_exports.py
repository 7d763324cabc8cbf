"""Exports, as Transformers 4, PEFT and llama.cpp's readers take them."""

import json
import os
import subprocess
import sys
import warnings
from pydoc_data.topics import topics

import gguf
import pytest
import sentencepiece
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from packtrain.metrics.log import Log
from packtrain.preparation.prepared_run import PreparedRun
from tests.support import reference
from tests.support.download import TRANSFORMERS_4
from tests.support.parity import IDS
from tests.support.tiny_models import ODD_LLAMA
from tests.support.weight_files import rewrite

OLD_TEMPLATE = "{% for m in messages %}OLD {{ m.content }}</s>{% endfor %}"
CHAT = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "The baker."}]
READ = """
import json, sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
ids = torch.tensor([json.loads(sys.argv[3])])
text = tokenizer.apply_chat_template(json.loads(sys.argv[2]), tokenize=False)
ends = tokenizer.convert_tokens_to_ids("<|im_end|>")
print(json.dumps([transformers.__version__[0], len(tokenizer), text, ends, model(ids, labels=ids).loss.item()]))
"""


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    (path := tmp_path_factory.mktemp("chats") / "chats.jsonl").write_text(json.dumps({"messages": CHAT}) + "\n")
    return path


@pytest.fixture(scope="module")
def tuned(bare, make_recipe, chats, tmp_path_factory):
    """From a base that has only a SentencePiece file and another template, and lacks chatml's tokens."""
    folder = tmp_path_factory.mktemp("tuned")
    base = reference.make_model(folder / "base", ODD_LLAMA | {"vocab_size": 401})
    with open(base / "tokenizer.model", "wb") as file:
        options = {"vocab_size": 401, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
        lines = iter(topics["types"].splitlines())
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **options)
    settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": OLD_TEMPLATE}))
    data = {"sources": [chats], "seq_len": 64, "chat_template": "chatml"}
    run = bare.run(make_recipe(model={"source": base}, data=data, train__iterations=2))[1]
    return run, run.export(folder / "out")


def test_llama_cpp_finds_the_added_tokens_and_the_trained_template(tuned):
    vocabulary = gguf.SentencePieceVocab(tuned[1])
    assert (vocabulary.vocab_size, vocabulary.added_tokens_list) == (403, ["<|im_start|>", "<|im_end|>"])
    assert gguf.SpecialVocab(tuned[1]).chat_template == (tuned[1] / "chat_template.jinja").read_text() != OLD_TEMPLATE


@pytest.mark.slow
@pytest.mark.skipif(not TRANSFORMERS_4.exists(), reason="`python -m tests.support.download` installs it")
def test_transformers_4_reads_what_transformers_5_does(tuned):
    command = [sys.executable, "-c", READ, tuned[1], json.dumps(CHAT), json.dumps(IDS[0].tolist())]
    found = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(TRANSFORMERS_4)}))
    text = AutoTokenizer.from_pretrained(tuned[1]).apply_chat_template(CHAT, tokenize=False)
    loss = reference.load(tuned[1])(IDS, labels=IDS).loss.item()
    assert (found, "<|im_end|>" in text) == (["4", 403, text, 402, pytest.approx(loss, abs=1e-5)], True)


def test_an_adapter_from_a_checkpoint_brings_a_base_that_peft_loads(bare, make_recipe, tuned, tmp_path):
    run = bare.run(make_recipe(model={"source": f"{tuned[0].dir}@2"}, lora={"rank": 2}, train__iterations=3))[1]
    adapted = AutoPeftModelForCausalLM.from_pretrained(run.export(tmp_path / "adapter", adapter=True))
    merged = reference.load(run.export(tmp_path / "merged"))
    torch.testing.assert_close(adapted(IDS).logits, merged(IDS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("rate", "is_lost"), [(1e-5, True), (3e-2, False)])
def test_a_merge_gets_a_precision_that_keeps_it_unless_one_is_named(bare, make_recipe, tmp_path, rate, is_lost):
    base = reference.make_model(tmp_path / "base", ODD_LLAMA)
    rewrite(base / "model.safetensors", lambda tensors: {name: each.bfloat16() for name, each in tensors.items()})
    model = {"source": base, "tokenizer": "bytes"}
    run = bare.run(make_recipe(model=model, lora={"rank": 2}, optim__lr=rate, train__precision="bf16"))[1]
    with warnings.catch_warnings(record=True, action="always") as caught:
        exports = [run.export(tmp_path / str(each), each) for each in ("fp32", "bf16", None)]
    before, exact, rounded, by_default = (
        torch.cat([each.flatten() for each in reference.load(folder).parameters()]) for folder in (base, *exports)
    )
    assert by_default.equal(exact if is_lost else rounded)
    assert (by_default - exact).norm() < 0.05 * (exact - before).norm()
    error = (rounded - exact).norm() / (exact - before).norm()
    said = [str(each.message) for each in caught if "rounding" in str(each.message)]
    assert [f"update by {error:.0%} of" in each for each in said] == [True] * is_lost


@pytest.mark.slow
def test_lora_trains_the_row_of_an_end_token_that_the_base_never_learnt(bare, make_recipe, chats, tmp_path):
    data, spares = {"sources": [chats], "seq_len": 64, "chat_template": "chatml"}, ["<|a|>", "<|b|>"]
    first = make_recipe(data=data, model__add_tokens=spares, train__iterations=1)
    base = bare.run(first)[1].export(tmp_path / "base")

    def never_trained(tensors):
        tensors["lm_head.weight"][257:] = tensors["lm_head.weight"][257].clone()
        return tensors

    rewrite(base / "model.safetensors", never_trained)
    recipe = make_recipe(model={"source": base}, data=data, lora={}, optim={"lr": 1e-2}, train__iterations=200)
    with pytest.warns(UserWarning, match=r"never trained to say <\|im_end\|>"):
        PreparedRun.prepare(recipe.override({"model.trainable_token_ids": []}), Log(quiet=True))
    with warnings.catch_warnings(action="error", category=UserWarning):
        run = bare.run(recipe.override({"batch.global_size": 1}))[1]
    tokenizer = AutoTokenizer.from_pretrained(out := run.export(tmp_path / "out"))
    text = tokenizer.apply_chat_template(CHAT, tokenize=False).rpartition("<|im_end|>")[0]
    adapted = AutoPeftModelForCausalLM.from_pretrained(run.export(tmp_path / "adapter", adapter=True))
    for model in (reference.load(out), adapted):
        logits = model(**tokenizer(text, return_tensors="pt")).logits
        assert logits[0, -1].softmax(-1)[tokenizer.convert_tokens_to_ids("<|im_end|>")] > 0.9
