"""The reward of the smollm2-grpo recipe."""

import difflib


def closeness(record, text):
    """Return 1 for the record's answer alone, and less the more the text differs from it."""
    return difflib.SequenceMatcher(None, text.strip(), record["answer"]).ratio()
