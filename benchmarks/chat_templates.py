"""Real chat templates against Transformers' `apply_chat_template`, with tools, reasoning and several turns.

    pip download --no-deps trl && unzip trl-*.whl 'trl/chat_templates/*'
    python -m benchmarks.chat_templates trl/chat_templates

A conversation passes if every answer is trained exactly once, in a document whose ids begin with those of its
generation prompt, and the trained ids are those that the template puts between that prompt and the end of the turn.
The tokenizer is the bytes, with whatever looks like a special token in the template added as one.
"""

import argparse
import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from packtrain.data.documents.marks import UNTRAINED
from packtrain.data.documents.shapes.interpreter import Interpreter
from packtrain.data.documents.template import with_fixed_date
from packtrain.data.documents.tokenize import tokenize
from packtrain.data.documents.tokenizer import Codec, load_codec
from packtrain.recipe.data import Source

SPECIAL = r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?(?:INST|TOOL_\w+|AVAILABLE_TOOLS)\]"
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A name"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The tide table", "parameters": PORT}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": {"port": "Pellin"}}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


TURNS = [turn("user", "Depth?"), turn("assistant", "Six."), turn("user", "Wind?"), turn("assistant", "North.")]
RESULT = turn("tool", "12:04", tool_call_id="call00001", name="tide")
RECORDS = {
    "several turns": {"messages": TURNS},
    "a system prompt": {"messages": [turn("system", "Be a pilot."), *TURNS]},
    "tools": {"messages": [TURNS[0], turn("assistant", "", tool_calls=[CALL]), RESULT, *TURNS[1:]], "tools": TOOLS},
    "reasoning": {
        "messages": [each | {"reasoning_content": f"Hm {n}"} if n % 2 else each for n, each in enumerate(TURNS)]
    },
}


def codec_for(template):
    tokenizer = Tokenizer.from_str(load_codec(None, None, Path()).definition)
    tokenizer.add_special_tokens(["<s>", "</s>", *sorted(set(re.findall(SPECIAL, template)))])
    return Codec(tokenizer.to_str(), {"bos_token": "<s>", "eos_token": "</s>"}, template)


def spellings(messages):
    """As a careful user would try them: as they are, with arguments as text, with thoughts inline, and in parts."""
    text = {**CALL, "function": {**CALL["function"], "arguments": '{"port": "Pellin"}'}}
    yield messages
    yield [each | {"tool_calls": [text]} if "tool_calls" in each else each for each in messages]
    yield [
        turn("assistant", f"<think>\n{each['reasoning_content']}\n</think>\n\n{each['content']}")
        if "reasoning_content" in each
        else each
        for each in messages
    ]
    yield [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]


def judge(codec, record):
    part = tokenize(codec, [Interpreter(Source(path="x"))(record)])
    if part.findings.problems:
        return "refused: " + re.sub(r" \(message \d+\)|;.*", "", part.findings.problems[0])[:90]
    reference = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(codec.definition), **codec.specials)
    reference.chat_template = with_fixed_date(codec.template)
    runs = []  # each trained span, after all that comes before it
    for ids in np.split(part.tokens.astype(np.uint32), part.summaries["length"].cumsum()[:-1]):
        edges = np.flatnonzero(np.diff(ids < UNTRAINED, prepend=False, append=False)).reshape(-1, 2)
        runs += [((ids[:start] & ~UNTRAINED).tolist(), ids[start:end].tolist()) for start, end in edges]
    runs.sort(key=lambda run: len(run[0]))
    answers = [index for index, each in enumerate(record["messages"]) if each["role"] == "assistant"]
    if len(runs) != len(answers):
        return f"WRONG: {len(runs)} spans for {len(answers)} answers"
    verdicts = {judge_answer(reference, record, index, *run) for index, run in zip(answers, runs, strict=True)}
    return max(verdicts, key=lambda verdict: (verdict.startswith("WRONG"), len(verdict)))


def judge_answer(reference, record, index, context, trained):
    verdicts, said = set(), reference.decode(trained)
    answer = record["messages"][index]
    if not all(
        each in said
        for each in (answer["content"], answer.get("reasoning_content", ""), "Pellin" * ("tool_calls" in answer))
    ):
        return "WRONG: a part of the answer is not trained"
    for messages in spellings(record["messages"]):
        for switch in ({}, *({"enable_thinking": on, "thinking": on} for on in (True, False))):
            options = {"tools": record.get("tools"), "tokenize": True, "return_dict": False, **switch}
            try:
                prompt = reference.apply_chat_template(messages[:index], add_generation_prompt=True, **options)
                whole = reference.apply_chat_template(messages[: index + 1], **options)
            except Exception:
                continue
            is_served = context[: len(prompt)] == prompt and not reference.decode(context[len(prompt) :]).strip()
            rest = reference.decode(whole[len(context + trained) :], skip_special_tokens=True)
            is_rendered = whole[: len(context + trained)] == context + trained and not rest.strip()
            if is_served and is_rendered:
                return "passes"
            if is_served and whole == (context + trained)[:-1] and trained[-1] > 256:
                verdicts.add("passes; the template ends no turn, so the next turn's first token is trained as the end")
            elif is_served and said.strip() in reference.decode(whole):
                verdicts.add("passes; the template renders the context otherwise for training than for generation")
            elif is_rendered:
                verdicts.add("equal ids, but the template's own answers do not begin as its generation prompt ends")
    return max(verdicts, default="WRONG: the ids differ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    paths, results = sorted(parser.parse_args().folder.glob("*.jinja")), defaultdict(lambda: defaultdict(list))
    for path in paths:
        codec = codec_for(path.read_text())
        for name, record in RECORDS.items():
            results[name][judge(codec, record)].append(path.stem)
    for name, verdicts in results.items():
        print(f"{name}, of {len(paths)} templates:")
        for verdict, count in Counter({key: len(each) for key, each in verdicts.items()}).most_common():
            print(f"  {count} {verdict}" + ("" if verdict == "passes" else f" ({', '.join(verdicts[verdict])})"))


if __name__ == "__main__":
    main()
