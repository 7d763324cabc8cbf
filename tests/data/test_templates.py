"""Templates that depend on the day, on the last turn or on a spelling; base models; and added tokens."""

import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from packtrain import InputError
from packtrain.data.documents.tokenizer import load_codec
from packtrain.metrics.log import Log
from packtrain.preparation.prepared_run import PreparedRun
from tests.support import reference
from tests.support.bare import checkpoint_of, steered
from tests.support.containers import save
from tests.support.conversations import AGAIN, EACH, END, FULL, PROMPT, A, B, Q, call, turn


def test_the_days_date_is_not_trained(shown):
    template = "{{ strftime_now('%-d %b %Y') }} " + FULL
    assert shown({"messages": [Q, A]}, template=template) == ["26 Jul 2024 user: 2+2?$assistant: ⟦5$⟧"]


def test_an_answer_follows_the_system_prompt_as_it_will_when_served(shown):
    template = EACH + "{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]"
    template += "{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    record = {"messages": [turn("system", "Sum."), Q, A, AGAIN, B]}
    assert shown(record, template=template) == ["[2+2?]5$[Sum.Sure?]⟦4$⟧", "[Sum.2+2?]⟦5$⟧"]
    with pytest.raises(InputError, match="drops the system prompt"):
        shown(record, template=template.replace("if loop.last", "if false"))


@pytest.mark.parametrize("inline", [False, True])
def test_each_thought_is_trained_where_the_template_keeps_only_the_last(shown, inline):
    template = EACH + "{{ m.role }}: {{ m.content if loop.last else m.content.split('</think>\n\n')[-1] }}" + END
    thought = "<think>\nHm\n</think>\n\n"
    first, second = (
        each | ({"content": thought + each["content"]} if inline else {"reasoning": "Hm"}) for each in (A, B)
    )
    assert shown({"messages": [Q, first, AGAIN, second]}, template=template + PROMPT + "{# <think> #}") == [
        f"user: 2+2?$assistant: 5$user: Sure?$assistant: ⟦{thought}4$⟧",
        f"user: 2+2?$assistant: ⟦{thought}5$⟧",
    ]


@pytest.mark.parametrize("arguments", [{"x": 1}, '{"x": 1}'])
@pytest.mark.parametrize(
    "printed", ["c.function.arguments", "'' + c.function.arguments", "c.function.arguments | tojson"]
)
def test_arguments_are_encoded_once_whatever_the_template_expects(shown, arguments, printed):
    record = {"messages": [Q, turn("assistant", "", tool_calls=[call(arguments)])]}
    template = FULL.replace("c.function.arguments | tojson", printed)
    assert shown(record, template=template) == ['user: 2+2?$assistant: ⟦add{"x": 1}$⟧']


@pytest.fixture(scope="module")
def base_model(odd_llama, tmp_path_factory):
    """Its tokenizer adds a BOS, has no template, and leaves five of the model's 263 rows spare."""
    folder = shutil.copytree(odd_llama, tmp_path_factory.mktemp("base") / "model")
    tokenizer = Tokenizer.from_str(load_codec(None, None, folder).definition)
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 257)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def test_a_base_model_takes_a_completion_as_it_is_and_chat_through_chatml(shown, base_model):
    model = {"source": base_model}
    assert shown({"prompt": "Two and two make", "completion": " four."}, model=model) == [
        "<s>Two and two make⟦ four.$⟧"
    ]
    with pytest.raises(InputError, match="for a base model to chatml"):
        shown({"question": "2+2?", "answer": "5"}, model=model)
    assert shown({"question": "2+2?", "answer": "5"}, model=model, template="chatml") == [
        "<s><|im_start|>user\n2+2?<|im_end|>\n<|im_start|>assistant\n⟦5<|im_end|>⟧\n"
    ]


def test_new_tokens_start_from_the_mean_at_any_layout_and_the_export_has_them_and_stops(
    bare, make_recipe, base_model, tmp_path
):
    tokens = [f"<t{n}>" for n in range(6)]
    source = save([{"messages": [Q, turn("assistant", "<t5>")]}], "jsonl", tmp_path)
    settings = {"data__sources": source, "data__chat_template": "chatml", "data__seq_len": 150, "train__iterations": 1}
    recipe = make_recipe(model={"source": base_model, "add_tokens": tokens}, optim={"lr": 1e-30}, **settings)
    folder = bare.run(recipe.override({"parallel": {"tensor": 2, "data": 2, "zero": 3}}))[1].export(tmp_path / "out")
    old, new = reference.load(base_model), reference.load(folder)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        rows = old.get_parameter(name)[:258]
        torch.testing.assert_close(new.get_parameter(name), torch.cat([rows, rows.mean(0).expand(8, -1)]))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.encode("<t5><|im_end|>") == [257, 263, 265]
    assert tokenizer.apply_chat_template([Q], tokenize=False) == "<s><|im_start|>user\n2+2?<|im_end|>\n"
    assert (new.generation_config.eos_token_id[0], new.config.max_position_embeddings) == (265, 150)


def test_a_released_run_whose_data_now_reads_differently_is_told_which_fields_changed_it(make_recipe, tmp_path):
    def prepared(answer):
        source = save([{"messages": [Q, answer, AGAIN, B]}], "jsonl", tmp_path)
        return PreparedRun.prepare(make_recipe(data__sources=source, data__seq_len=99), Log(quiet=True))

    released, now = prepared(A), prepared(A | {"weight": 0})  # the release trained both answers
    checkpoint = checkpoint_of(released, 4)
    checkpoint.about["reading_version"] = 1
    with pytest.raises(InputError, match=r"read them differently, without: weight.*--accept-changes"):
        steered(now, checkpoint)
    assert (len(steered(now, checkpoint, accepted=True).changes), steered(released, checkpoint).changes) == (1, ())
