"""Every key that `eval` accepts takes effect, and a model scores the same under each of its names."""

import json

import pytest
from peft import PeftModel

from packtrain import InputError
from packtrain.data.order.samples import Samples
from packtrain.data.prepare import prepare_data
from packtrain.tools.eval import evaluate
from tests.support import reference
from tests.support.peft_models import peft_adapter

BYTES = ["model.tokenizer=bytes", "data.seq_len=37"]


@pytest.fixture(scope="module")
def texts(tmp_path_factory, corpus):
    (path := tmp_path_factory.mktemp("texts") / "texts.jsonl").write_text(
        "".join(corpus.read_text().splitlines(True)[:9])
    )
    return str(path)


@pytest.fixture(scope="module")
def loss_of(make_recipe, texts):
    data = prepare_data(make_recipe(data__sources=[texts]), 263)
    rows = Samples(data.plan, data.root).train(range(data.plan.phases[0].train[0].samples))

    def loss_of(model):
        total, count = reference.summed_loss(model, rows.input_ids, rows.labels, rows.position_ids)
        return pytest.approx(total.item() / count, rel=1e-5)

    return loss_of


def test_an_adapter_is_scored_as_a_key_or_as_the_model(odd_llama, texts, loss_of, tmp_path):
    adapter = peft_adapter(odd_llama, tmp_path, lora_dropout=0.1)
    expected = loss_of(PeftModel.from_pretrained(reference.load(odd_llama), adapter))
    assert evaluate(str(odd_llama), texts, [*BYTES, f"lora.source={adapter}"])["loss"] == expected
    assert evaluate(str(adapter), texts, BYTES)["loss"] == expected != loss_of(reference.load(odd_llama)).expected


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_lora_run_is_scored_as_it_trained_and_takes_a_further_adapter(
    bare, make_recipe, odd_llama, texts, loss_of, tmp_path, quantize
):
    model = {"source": odd_llama, "tokenizer": "bytes", "quantize": quantize}
    run = bare.run(make_recipe(model=model, lora={"rank": 2}, train__iterations=3, optim__lr=0.03))[1]
    merged = run.export(tmp_path / "merged")
    assert evaluate(run.dir, texts)["loss"] == loss_of(reference.load(merged))
    further = peft_adapter(merged, tmp_path / "further")
    expected = loss_of(PeftModel.from_pretrained(reference.load(merged), further))
    assert evaluate(run.dir, texts, [f"lora.source={further}"])["loss"] == expected


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("optim.lr=1", "optim.lr has no bearing"),
        ("checkpoint.every=1", "checkpoint.every has no bearing"),
        ("data.validation=0.1", "data.validation has no bearing"),
        ("model.source=other", "model.source has no bearing"),
        ("lora.rank=4", "no adapter to score; add lora.source"),
        ("objective.kind=dpo", "cannot apply objective.kind dpo"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(odd_llama, texts, key, message):
    with pytest.raises(InputError, match=message):
        evaluate(str(odd_llama), texts, [*BYTES, key])


def test_overlong_conversations_are_refused_by_default_and_otherwise_counted(odd_llama, tmp_path, capsys):
    records = ({"prompt": "?", "completion": "a" * length, "origin": "web"} for length in (3, 97))
    (path := tmp_path / "chats.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    with pytest.raises(InputError, match=r"1 of 2 conversations is longer .* Set data\.seq_len=117"):
        evaluate(str(odd_llama), str(path), BYTES)
    result = evaluate(str(odd_llama), str(path), [*BYTES, "data.overlong=drop"])
    assert (result["dropped"], result["tokens"], "fields not used: origin" in capsys.readouterr().err) == (1, 4, True)
