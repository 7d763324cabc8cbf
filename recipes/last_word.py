"""The reward and the score of the smollm2-grpo recipe. A record's prompt ends with a list of words."""


def reward(record, text):
    """Return 1 if the text names the list's last word alone, less if it names others too, and 0 if it lacks that."""
    words = record["prompt"].partition(": ")[2].split(", ")
    named = [word for word in words if word in text.lower()]
    return 1 / len(named) if words[-1] in named else 0.0


def is_right(record, text):
    return reward(record, text) == 1
