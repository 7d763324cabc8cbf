"""Messages in every usual spelling, made into those that chat templates take."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from packtrain.data.documents.records import Message, fold
from packtrain.data.documents.shapes.fields import NEEDS_A_TOWER
from packtrain.data.documents.shapes.values import (
    UnreadableValue,
    is_absent,
    list_of,
    parsed,
    text_of,
    weight_of,
    with_numbers,
)

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_CONTENTS = ("content", "value", "text", "refusal")
_REASONINGS = ("reasoning_content", "reasoning", "thinking", "thought")
_WEIGHTS = ("weight", "loss_weight", "loss_mask", "loss", "loss_scale", "train", "training", "trainable")
_UNTRAINABLE = ("train_detail", "training_detail", "mask", "audio", "image", "images")
_TEXT_PARTS = ("text", "input_text", "output_text")
_EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("human", "gpt"), ("input", "output"))


class Turns:
    """Gathers the messages of one conversation. `used` and `unused` collect the names of the messages' fields."""

    def __init__(self, used: set[str], unused: set[str]) -> None:
        self.messages: list[Message] = []
        self.trained: list[int] = []
        self._used = used
        self._unused = unused
        self._unanswered: list[Message] = []  # calls whose ids were made up here

    def add_all(self, messages: Any, what: str, is_context: bool = False) -> None:
        for raw in list_of(messages, what):
            if isinstance(raw, list) and len(raw) == 2 and not any(isinstance(each, Mapping) for each in raw):
                raw = {"human": raw[0], "assistant": raw[1]}
            if not isinstance(raw, Mapping):
                raise UnreadableValue(f"{what} must hold messages, or [question, answer] pairs")
            for fields in _each_turn({fold(key): value for key, value in raw.items()}):
                self._add(fields, is_context)

    def _add(self, fields: dict[str, Any], is_context: bool) -> None:
        where = f"message {len(self.messages) + 1}"
        names = list(fields)
        said = fold(_take(fields, ("role", "from", "speaker"))[1] or "")
        if (role := _ROLES.get(said)) is None:
            raise UnreadableValue(f"{where} has the role {said!r}; use system, user, assistant or tool")
        if fields.keys().isdisjoint((*_CONTENTS, *_REASONINGS, "tool_calls", "function_call")):
            raise UnreadableValue(f"{where} has no content; its fields are: {', '.join(names)}")
        if name := _take(fields, _UNTRAINABLE)[0]:
            raise UnreadableValue(f"{where} has the field {name}, which Packtrain cannot follow; remove it")
        wanted = self._weight(fields, where)
        message = self._content(fields, role, where)
        role = message["role"]
        if role != "assistant" and (wanted or message.keys() & {"tool_calls", "reasoning_content"}):
            what = "a weight of 1" if wanted else "tool_calls or reasoning"
            raise UnreadableValue(f"{where} has the role {said} and {what}, which only the assistant's can have")
        message |= {key: value for key in ("tool_call_id", "name") if (value := fields.pop(key, None))}
        if role == "tool" and self._unanswered and "tool_call_id" not in message:
            call = self._unanswered.pop(0)
            message = message | {"tool_call_id": call["id"], "name": message.get("name", call["function"]["name"])}
        if said in ("function_call", "tool_call", "observation", "function"):
            self._used.add(said)
        self._unused.update(f"a message's {key}" for key, value in fields.items() if not is_absent(value))
        is_trained = role == "assistant" and wanted is not False and (wanted or not is_context)
        last = len(self.messages) - 1
        follows_an_answer = last >= 0 and self.messages[last]["role"] == "assistant"
        if _ROLES[said] == "call" and follows_an_answer and is_trained == (last in self.trained[-1:]):
            self.messages[last].setdefault("tool_calls", []).extend(message["tool_calls"])
            return
        self.messages.append(message)
        if is_trained:
            self.trained.append(last + 1)

    def _weight(self, fields: dict[str, Any], where: str) -> bool | None:
        """Return whether a message is trained, or None if it does not say. Any weight of 0 wins."""
        stated = {name: fields.pop(name) for name in (*_WEIGHTS, "masked") if not is_absent(fields.get(name))}
        self._used.update(stated)
        weights = [weight_of(value, f"the {name} of {where}") != (name == "masked") for name, value in stated.items()]
        return all(weights) if weights else None

    def _content(self, fields: dict[str, Any], role: str, where: str) -> Message:
        content = _take(fields, _CONTENTS, blank_counts=True)[1]
        reasoning_name, reasoning = _take(fields, _REASONINGS)
        texts = list[str]()
        thoughts = [text_of(reasoning)]
        calls = []
        self._used.update(filter(None, [reasoning_name]))
        listed = fields.pop("tool_calls", None)
        if not is_absent(listed):
            calls += [_call(each, where) for each in list_of(listed, f"the tool_calls of {where}")]
            self._used.add("tool_calls")
        single = fields.pop("function_call", None)
        unnumbered = [] if is_absent(single) else [single]
        if role == "call":
            role, content, unnumbered = "assistant", [], [content]
        for part in content if isinstance(content, list) else [text_of(content)]:
            kind, value = self._part(part, where)
            if kind == "tool_call":
                unnumbered.append(value)
            else:
                (texts if kind == "text" else thoughts).append(text_of(value))
        for value in unnumbered:
            self._used.add("function_call")
            for call in (_call(each, where) for each in list_of(value, f"the tool call of {where}")):
                # Templates that pair results with calls need ids, and Mistral's needs nine letters and digits.
                calls.append({"id": f"call{len(self.messages) % 1000:03d}{len(calls) % 100:02d}"} | call)
        if role == "assistant" and (unnumbered or not calls):
            self._unanswered = [*self._unanswered, *calls] if unnumbered and self._ends_in_a_call() else list(calls)
        message: Message = {"role": role, "content": "".join(texts)}
        more = {"tool_calls": calls, "reasoning_content": "".join(thoughts)}
        return message | {key: value for key, value in more.items() if value}

    def _ends_in_a_call(self) -> bool:
        return bool(self.messages) and "tool_calls" in self.messages[-1]

    def _part(self, part: Any, where: str) -> tuple[str, Any]:
        if isinstance(part, str):
            return "text", part
        kind = fold(part.get("type", "text")) if isinstance(part, Mapping) else type(part).__name__
        if "image" in kind:
            raise UnreadableValue(f"{where} holds a part of the type {kind}, {NEEDS_A_TOWER}")
        if kind not in (*_TEXT_PARTS, "reasoning", "thinking", "tool_call"):
            raise UnreadableValue(f"{where} holds a part of the type {kind}, and Packtrain trains on text and images")
        if name := next((name for name in _WEIGHTS if not is_absent(part.get(name))), None):
            raise UnreadableValue(f"a part of {where} has its own {name}; give that to the whole message")
        name = next((name for name in (*_CONTENTS, kind) if part.get(name) is not None), None)
        if name is None and part.keys().isdisjoint((*_CONTENTS, kind)):
            raise UnreadableValue(f"a part of {where} has no text; its fields are: {', '.join(map(str, part))}")
        if name != "text":
            self._used.add("content parts")
        return "text" if kind in _TEXT_PARTS else kind, part.get(name)


def _take(fields: dict[str, Any], names: tuple[str, ...], blank_counts: bool = False) -> tuple[str | None, Any]:
    """Remove the first of these fields that holds anything, and return its name and its value."""
    for name in names:
        if not is_absent(fields.get(name)) or (blank_counts and isinstance(fields.get(name), str) and fields[name]):
            return name, fields.pop(name)
    return None, None


def _each_turn(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the messages in one entry. Some formats keep a question and its answer in the same entry."""
    names = next((pair for pair in _EXCHANGES if fields.keys() >= set(pair)), None)
    if names is None or fields.get("role") or fields.get("from"):
        yield fields
        return
    system = fields.pop("system", None)
    if not is_absent(system):
        yield {"role": "system", "content": system}
    yield {"role": "user", "content": fields.pop(names[0])}
    yield {"content": fields.pop(names[1])} | fields | {"role": "assistant"}


def _call(call: Any, where: str) -> Message:
    """Return a tool call in OpenAI's present form. Arguments stay a mapping or its JSON text, as they were given."""
    is_wrapped = isinstance(call, Mapping) and call.get("function")
    function = parsed(call["function"], f"a tool call of {where}") if is_wrapped else call
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UnreadableValue(f"a tool call of {where} has no name; write it as {{name, arguments}}")
    arguments = function.get("arguments", function.get("parameters"))
    arguments = {} if arguments in (None, "") else with_numbers(arguments)
    if not isinstance(parsed(arguments, f"the text of the arguments in {where}"), Mapping):
        raise UnreadableValue(f"the arguments of a tool call in {where} must be a JSON object")
    if is_wrapped:
        return {"type": "function", **call, "function": {**function, "arguments": arguments}}
    wrapped = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return wrapped | ({"id": call["id"]} if call.get("id") else {})


def tool_list(value: Any, what: str) -> list[Message]:
    """Return the list of tools as templates expect it, with each function's description inside `function`."""
    tools = list_of(value, what)
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise UnreadableValue(f"{what} must be a list of functions' descriptions")
    bare = ({key: value for key, value in tool.items() if (key, value) != ("type", "function")} for tool in tools)
    return [
        tool if "function" in tool else {"type": "function", "function": each}
        for tool, each in zip(tools, bare, strict=True)
    ]
