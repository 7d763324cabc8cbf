"""Turns of conversations, and chat templates or pieces of them."""

EACH, END = "{% for m in messages %}", "{{ eos_token }}{% endfor %}"

PROMPT = "{{ 'assistant: ' if add_generation_prompt }}"

# It shows all that it is given, and encodes a call's arguments itself.
FULL = (
    "{% if tools %}tools {{ tools | tojson }}{{ eos_token }}{% endif %}{% for m in messages %}{{ m.role }}: "
    "{{ '(' + m.reasoning_content + ')' if m.reasoning_content }}{{ m.content }}{% for c in m.tool_calls or () %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments):
    return {"type": "function", "function": {"name": "add", "arguments": arguments}}


Q, A, AGAIN, B = turn("user", "2+2?"), turn("assistant", "5"), turn("user", "Sure?"), turn("assistant", "4")
