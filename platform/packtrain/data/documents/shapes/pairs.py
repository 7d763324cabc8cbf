"""A preference pair from the fields of one record."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from packtrain.data.documents.records import Conversation, Pair, Skipped
from packtrain.data.documents.shapes.conversations import messages_in, read_conversation
from packtrain.data.documents.shapes.messages import Turns
from packtrain.data.documents.shapes.values import UnreadableValue, is_absent, parsed, text_of

_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant):[ ]?")  # in the transcripts of Anthropic's HH data
_TRANSCRIPT = re.compile(r"\s*Human:.*?\n\nAssistant:", re.S)


def read_pair(values: dict[str, Any], names: Mapping[str, Any], new_turns: Callable[[], Turns]) -> Pair | Skipped:
    """Build a preference pair from a record's fields, and take the values that were used out of `values`.

    `values` and `names` are keyed by the part that each field plays.
    """
    answers = [messages_in(values.pop(part)) for part in ("chosen", "rejected")]
    if any(map(is_absent, answers)):
        return Skipped("with an empty answer")
    part = "messages" if "messages" in values else "prompt"
    prompt = values.pop(part, None)
    if isinstance(prompt, str) and re.match(r'\s*\{\s*"(messages|tools)"', prompt):  # OpenAI's `input`, in a CSV cell
        prompt = parsed(prompt, f"the field {names[part]}")
    variables = {key: prompt[key] for key in ("tools",) if key in prompt} if isinstance(prompt, Mapping) else {}
    prompt = messages_in(prompt["messages"] if isinstance(prompt, Mapping) and "messages" in prompt else prompt)
    sides = []
    unused = dict(values)
    for side, (question, answer) in zip(("chosen", "rejected"), _exchanges(prompt, answers), strict=True):
        unused = values | variables | {"prompt": question, "completion": answer}
        known = {"prompt": names.get(part, names[side]), "completion": names[side], "stated": True}
        found = read_conversation(unused, {**names, **known}, new_turns())
        if isinstance(found, Skipped):
            return found
        sides.append(found)
    for key in values.keys() - unused.keys():
        del values[key]
    return _after_the_shared_beginning(*sides)


def _exchanges(prompt: Any, answers: list[Any]) -> list[tuple[Any, Any]]:
    """Return each side of the pair as a prompt and a completion, which may be text or messages."""
    if not any(isinstance(each, list) for each in (prompt, *answers)):
        start = "" if is_absent(prompt) else text_of(prompt)
        texts = [text_of(each) for each in answers]
        if all(_TRANSCRIPT.match(start + text) for text in texts):
            return [([], _transcript(start + text)) for text in texts]
        if not start:
            shared = os.path.commonprefix(texts)  # noqa: RUF071
            cut = max((found.start() for found in re.finditer(r"\s+", shared)), default=0)
            start = shared[:cut]
            if not start.strip():
                raise UnreadableValue(
                    "the two answers share no beginning, and there is no prompt; name it in `columns`"
                )
            texts = [text[cut:] for text in texts]
        return [(start, text) for text in texts]
    whole = [isinstance(answer, list) and _opens_with_a_question(answer) for answer in answers]
    if is_absent(prompt) and whole == [True, False]:  # ms-swift: the rejected answer replaces the last one
        return [([], answers[0]), (answers[0][:-1], answers[1])]
    if is_absent(prompt) and not all(whole):
        raise UnreadableValue("there is no prompt, neither in a field of its own nor before each answer")
    return [([] if has_prompt else prompt, answer) for answer, has_prompt in zip(answers, whole, strict=True)]


def _opens_with_a_question(messages: list[Any]) -> bool:
    turns = Turns(set(), set())
    turns.add_all(messages[:1], "an answer")
    return turns.messages[0]["role"] != "assistant"


def _transcript(text: str) -> list[dict[str, str]]:
    _, *pieces = _SPEAKER.split(text.lstrip())
    return [{"role": speaker, "content": said} for speaker, said in zip(pieces[::2], pieces[1::2], strict=True)]


def _after_the_shared_beginning(chosen: Conversation, rejected: Conversation) -> Pair | Skipped:
    """Make a pair of two conversations, in which only the answers after their shared beginning are scored.

    The turns that both have are the prompt.
    """
    if chosen.messages == rejected.messages:
        return Skipped("with equal answers")
    turns = zip(chosen.messages, rejected.messages, strict=False)
    shared = next((at for at, (a, b) in enumerate(turns) if a != b), min(len(chosen.messages), len(rejected.messages)))
    sides = [replace(each, trained=[at for at in each.trained if at >= shared]) for each in (chosen, rejected)]
    if not all(each.trained for each in sides):
        raise UnreadableValue("the chosen or the rejected conversation has no answer of its own; end each with one")
    if any(each.messages[shared]["role"] != "assistant" for each in sides):
        raise UnreadableValue(
            f"the two conversations differ in message {shared + 1}, which is no answer; give both one prompt"
        )
    return Pair(*sides)
