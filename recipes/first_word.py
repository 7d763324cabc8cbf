"""The reward of the smollm2-grpo recipe. A record's prompt ends with a list of words."""


def is_right(record, text):
    """Return whether the text names the record's answer, and no other word of its list."""
    words = record["prompt"].partition(": ")[2].split(", ")
    return [word for word in words if word in text.lower()] == [record["answer"]]
