import json
import random
import re

import pytest
import torch
from tokenizers import Tokenizer, processors

from packtrain import InputError
from packtrain.data.documents.chat import ChatRenderer
from packtrain.data.documents.records import Conversation
from packtrain.data.documents.tokenize import tokenize
from packtrain.data.documents.tokenizer import Codec, load_codec
from packtrain.data.report import describe_batch
from tests.support.prepared_data import epoch

TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say hi <|endoftext|> twice"},
    {"role": "assistant", "content": " hi "},
    {"role": "user", "content": "hi"},
    {"role": "assistant", "content": "hi"},
]
EACH = "{% for m in messages %}"
TEMPLATES = {
    "end-of-turn token": (EACH + "<{{ m.role }}>\n{{ m.content }}{{ eos_token }}\n{% endfor %}", [" hi $", "hi$"]),
    "trimmed, as Llama 2": (
        EACH + "{% if m.role == 'assistant' %} {{ m.content | trim }} {{ eos_token }}{% else %}[INST] {{ m.content }} "
        "[/INST]{% endif %}{% endfor %}",
        ["hi $", "hi $"],
    ),
    "system before the last question, as Mistral": (
        EACH + "{% if m.role == 'user' %}[{{ messages[0].content if loop.revindex <= 2 }}{{ m.content }}]"
        "{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
        [" hi $", "hi$"],
    ),
    "plain words": (EACH + "### {{ m.role }}: {{ m.content }} END\n{% endfor %}", [" hi  END", "hi END"]),
    "rewritten answers": (
        EACH + "{{ m.role }}:{{ m.content | upper }}{{ eos_token }}{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}",
        [" HI $", "HI$"],
    ),
    "generation markers": (
        EACH + "{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}>{{ m.content }}{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}{{ eos_token }}{% endfor %}",
        ["> hi $", ">hi$"],
    ),
}  # fmt: skip


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def exchange(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_answer_and_its_end_of_turn_is_trained_and_nothing_else(name, tmp_path):
    template, expected = TEMPLATES[name]
    documents = ChatRenderer(load_codec(None, template, tmp_path))(Conversation(TALK, [2, 4]))
    assert [text[a:b].replace("<|endoftext|>", "$") for text, spans in documents for a, b in spans] == expected
    assert len(documents) == (2 if "Mistral" in name else 1)


def test_a_bos_is_added_to_text_and_never_doubled_in_chat(tmp_path):
    tokenizer = Tokenizer.from_str(load_codec(None, None, tmp_path).definition)
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 257)])
    template = "{{ bos_token }}" + TEMPLATES["end-of-turn token"][0]
    codec = Codec(tokenizer.to_str(), {"bos_token": "<s>", "eos_token": "<|endoftext|>"}, template)
    assert tokenize(codec, ["a", "<s>a"]).tokens.tolist() == [257, 97, 256] * 2
    assert (tokenize(codec, [Conversation(TALK, [2, 4])]).tokens & 0xFFFF).tolist().count(257) == 1


@pytest.mark.parametrize(
    "record",
    [
        exchange("Add.\n\n1 2", "3"),
        {"Conversations": [{"from": "human", "value": "Add.\n\n1 2"}, {"from": "gpt", "value": "3"}]},
        {"prompt": "Add.\n\n1 2", "completion": 3},
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": "Add.\n\n1 2"}]}], "completion": "3"},
        {"instruction": "Add.", "input": "1 2", "output": "3", "text": "the same, run together"},
    ],
)
def test_every_kind_of_record_is_the_same_conversation(prepare, tmp_path, record):
    data = prepare(write(tmp_path / "chat.jsonl", [record]))
    assert list(describe_batch(data, [epoch(data)])) == [
        "== sample 0 (8 tokens of padding)",
        f"-- {tmp_path}/chat.jsonl, line 1 (29 tokens)",
        "user: Add.\n\n1 2<|endoftext|>assistant: ⟦3<|endoftext|>⟧",
    ]


@pytest.mark.parametrize(("shortest", "longest", "seq_len"), [(1, 100, 512), (20, 40, 256), (1, 400, 2048)])
def test_short_conversations_are_packed_whole_with_little_padding(prepare, tmp_path, shortest, longest, seq_len):
    draw = random.Random(0)
    records = [exchange(f"{n} ?", "a" * draw.randint(shortest, longest)) for n in range(1500)]
    data = prepare(write(tmp_path / "chat.jsonl", records), data__seq_len=seq_len)
    rows = epoch(data)
    assert data.report["sources"][0]["padding"] == pytest.approx(1 - rows.tokens / rows.input_ids.size)
    assert data.report["sources"][0]["padding"] <= 0.03
    assert sorted(each.row for row in rows.documents for each in row) == list(range(1, 1501))
    assert (rows.labels != -100).sum() == sum(len(record["messages"][1]["content"]) + 1 for record in records)


def test_overlong_conversations_follow_the_policy(prepare, tmp_path):
    records = [exchange("q", "a"), exchange("q", "a" * 99), exchange("q" * 99, "a"), {"messages": TALK[:2]}]
    path = write(tmp_path / "chat.jsonl", [*records, exchange("q", None), {"prompt": "q", "completion": ""}])
    cut, dropped = (prepare(path, data__overlong=policy).report["sources"][0] for policy in ("truncate", "drop"))
    assert (cut["documents"], cut["truncated"], cut["skipped"]) == (
        2,
        1,
        {"empty": 2, "nothing to train": 1, "overlong": 1},
    )
    assert (dropped["documents"], dropped["truncated"], dropped["skipped"]["overlong"]) == (1, 0, 2)
    with pytest.raises(InputError, match=r"2 of 3 conversations are longer .* 119 tokens .*line [23]"):
        prepare(path)


def test_a_conversation_that_the_template_refuses_is_named(prepare, tmp_path):
    path = write(tmp_path / "chat.jsonl", [exchange("q", "a"), {"messages": TALK}])
    template = "{{ raise_exception('no system role') if messages[0].role == 'system' }}" + TEMPLATES["plain words"][0]
    with pytest.raises(InputError, match="line 2: the chat template refuses the conversation: no system role"):
        prepare(path, data__chat_template=template)


@pytest.mark.slow
@pytest.mark.hub
def test_a_packed_batch_has_the_loss_of_its_conversations_run_one_by_one(bare, make_recipe, tmp_path):
    from transformers import AutoTokenizer

    from tests.support import reference

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    talks = [
        [each | {"content": each["content"].replace("<|endoftext|>", "")} for each in TALK],
        exchange("Größe?", "\nSize, 東京.")["messages"],
        exchange("End now", "No.")["messages"],
    ]
    path = write(tmp_path / "chat.jsonl", [{"messages": talk} for talk in talks])
    recipe = make_recipe(
        model={"source": name}, data__sources=path, data__seq_len=160, batch__global_size=1, train__iterations=1
    )
    result = bare.train(recipe.override({"parallel.zero": 0}))
    assert result.prepared.data.plan.phases[0].train[0].samples == 1
    tokenizer, model, total, count = AutoTokenizer.from_pretrained(name), reference.load(name), 0.0, 0
    for talk in talks:
        text = tokenizer.apply_chat_template(talk, tokenize=False)
        answers = [found.span(1) for found in re.finditer(r"(?s)<\|im_start\|>assistant\n(.*?<\|im_end\|>)", text)]
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, return_tensors="pt")
        said = torch.tensor([any(a < end <= b for a, b in answers) for _, end in encoded["offset_mapping"][0].tolist()])
        with torch.no_grad():
            total += model(encoded["input_ids"], labels=encoded["input_ids"].where(said, -100)).loss.item() * said.sum()
        count += said.sum()
    assert result["trained_tokens"] == [count]
    assert result["loss"] == pytest.approx([float(total / count)], rel=1e-5)
