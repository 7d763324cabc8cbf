"""Text from a file or a name, without what a terminal would obey."""


def printable(value: object) -> str:
    text = str(value)
    return text if text.isprintable() else "".join(each if each.isprintable() else " " for each in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
