"""A conversation from the fields of one record."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from packtrain.data.documents.records import MAX_RECORD, TOO_LARGE, Conversation, Skipped, fold
from packtrain.data.documents.shapes.messages import Turns, tool_list
from packtrain.data.documents.shapes.values import (
    UnreadableValue,
    is_absent,
    list_of,
    parsed,
    switch_of,
    text_of,
    weight_of,
    with_numbers,
)

_VERDICTS = {"good": True, "desirable": True, "bad": False, "undesirable": False}


def verdict_of(label: Any) -> bool | None:
    """Return whether a record's label calls its answer good, or None if the label says neither."""
    return _VERDICTS.get(fold(label), switch_of(label))


def read_conversation(values: dict[str, Any], names: Mapping[str, Any], turns: Turns) -> Conversation | Skipped:
    """Build a conversation from a record's fields, and take the values that were used out of `values`.

    `values` and `names` are keyed by the part that each field plays.
    """

    def take(part: str) -> Any:
        return None if is_absent(values.get(part)) else values.pop(part)

    def what(part: str) -> str:
        return f"the field {names[part]}"

    verdict = verdict_of(values.get("label"))
    if verdict is not None and take("label") is not None and not verdict:
        return Skipped("labelled bad")
    if (weight := take("weight")) is not None and not weight_of(weight, what("weight")):
        return Skipped("of weight 0")
    if "segments" in values:
        return _segments(values.pop("segments"), what("segments"))
    is_one_exchange = _gather_turns(values, names, turns)
    messages = turns.messages
    trained = turns.trained
    reasoning = text_of(take("reasoning")) if trained else ""
    if reasoning and messages[trained[-1]].setdefault("reasoning_content", reasoning) != reasoning:
        raise UnreadableValue(f"{what('reasoning')} differs from the last answer's own reasoning; keep one of them")
    if sum(len(turn["content"]) + len(turn.get("reasoning_content", "")) for turn in messages) > MAX_RECORD:
        raise UnreadableValue(TOO_LARGE)
    answers = [turn for turn in messages if turn["role"] == "assistant"]
    has_substance = any(
        turn["content"].strip() or turn.keys() & {"tool_calls", "reasoning_content"} for turn in answers
    )
    if not messages or (answers and not has_substance):
        return Skipped("empty")
    variables = parsed(take("chat_template_kwargs"), "the field chat_template_kwargs") or {}
    if not isinstance(variables, Mapping):
        raise UnreadableValue(f"{what('chat_template_kwargs')} must be a mapping")
    variables = dict(variables)
    for part, read in (("tools", tool_list), ("documents", list_of), ("controls", parsed)):
        if (value := take(part)) is not None and (content := read(value, what(part))):
            variables[part] = content
    may_be_plain = is_one_exchange and len(messages) == 2 and not variables and "reasoning_content" not in messages[1]
    return Conversation(messages, trained, with_numbers(variables), "without a template" if may_be_plain else "never")


def _gather_turns(values: dict[str, Any], names: Mapping[str, Any], turns: Turns) -> bool:
    """Add the record's messages to `turns`, and return whether they are a prompt and a completion given as text."""
    question, answer = (messages_in(values.pop(part, None)) for part in ("prompt", "completion"))
    messages = values.pop("messages", None)
    if "prompt" in names and not isinstance(question, list):
        more = [_passage(values.pop(part), names[part]) for part in ("input", "context") if part in values]
        text = "\n\n".join(part for part in (text_of(question), *more) if part.strip())
        messages = [{"role": "user", "content": text}]
    elif "prompt" in names:
        messages = question
    given = [] if is_absent(messages) else list_of(messages, f"the field {names.get('prompt', names.get('messages'))}")
    stated_turns = Turns(set(), set())
    stated_turns.add_all(given, "the conversation")
    opening = next(
        (at for at, turn in enumerate(stated_turns.messages) if turn["role"] != "system"), len(stated_turns.messages)
    )
    if system := text_of(values.pop("system", None)):
        if not opening:
            turns.add_all([{"role": "system", "content": system}], "the system prompt")
        elif stated_turns.messages[0]["content"] != system:
            raise UnreadableValue(f"the field {names['system']} differs from the system message; keep one of them")
    ends_in_an_answer = bool(stated_turns.messages) and stated_turns.messages[-1]["role"] == "assistant"
    has_completion = "prompt" in names or (not is_absent(answer) and not ends_in_an_answer)
    turns.add_all(given[:opening], "the conversation")
    history = values.pop("history", None)
    if not is_absent(history):
        turns.add_all(history, f"the field {names['history']}")
    turns.add_all(given[opening:], "the conversation", is_context=has_completion)
    if not has_completion:
        values["completion"] = answer
    elif not isinstance(answer, list):
        turns.add_all([{"role": "assistant", "content": answer}], "the completion")
    else:
        whole = Turns(set(), set())
        whole.add_all(answer, f"the field {names['completion']}")
        repeated = (
            len(stated_turns.messages) if whole.messages[: len(stated_turns.messages)] == stated_turns.messages else 0
        )
        turns.add_all(answer[repeated:], f"the field {names['completion']}")
    is_text = "prompt" in names and not isinstance(question, list) and not isinstance(answer, list)
    return is_text and (
        names.get("stated") or (fold(names["prompt"]), fold(names["completion"])) == ("prompt", "completion")
    )


def _passage(value: Any, name: Any) -> str:
    if isinstance(value, list | Mapping) and not is_absent(value):
        raise UnreadableValue(
            f"the field {name} must be text, to follow the prompt; `columns: {{{name}: null}}` passes over it"
        )
    return "" if is_absent(value) else text_of(value)


def messages_in(value: Any) -> Any:
    """Return the value as a list of messages if it is such a list, one message, or the JSON text of either."""
    if isinstance(value, str) and value.lstrip("[ \n").startswith("{") and ('"role"' in value or '"from"' in value):
        try:
            found = list_of(value, "")
        except UnreadableValue:
            return value
        keys = [set(map(fold, each)) if isinstance(each, Mapping) else set() for each in found]
        is_chat = all(each & {"role", "from"} and each & {"content", "value", "tool_calls"} for each in keys)
        return found if is_chat else value
    if isinstance(value, Mapping):
        return value["messages"] if "messages" in value and len(value) == 1 else [value]
    return list_of(value, "a list of messages") if isinstance(value, list) else value


def _segments(value: Any, what: str) -> Conversation | Skipped:
    """Read Axolotl's template-free form: pieces of text, each with a label that says whether it is trained."""
    pieces = [] if is_absent(value) else list_of(value, what)
    if not all(isinstance(piece, Mapping) and piece.keys() >= {"text", "label"} for piece in pieces):
        raise UnreadableValue(f"{what} must be a list of {{text, label}}")
    messages = [{"role": "user", "content": text_of(piece["text"])} for piece in pieces]
    trained = [index for index, piece in enumerate(pieces) if weight_of(piece["label"], f"a label in {what}")]
    return Conversation(messages, trained, as_plain_text="always") if pieces else Skipped("empty")
