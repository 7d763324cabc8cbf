"""A task's records as questions. Those of published benchmarks are worded as lm-evaluation-harness words them."""

from __future__ import annotations

import itertools
import re
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from packtrain.data.documents.records import Conversation, fold
from packtrain.data.documents.shapes.conversations import messages_in, read_conversation
from packtrain.data.documents.shapes.fields import NAME_A_TASKS_FIELDS, NAMES, TASK_PROMPTS
from packtrain.data.documents.shapes.messages import Turns
from packtrain.data.documents.shapes.values import UnreadableValue, is_absent
from packtrain.data.tasks.answers import LETTERS, Form, readings_of
from packtrain.data.tasks.fields import LISTS_OF_CHOICES, BadItem, TaskRecord, choices_of, text_of, unpacked

_ANSWERS = ("answer", "gold", "label", "target", "output", "completion", "response")
_PASSAGES = ("passage", "article", "paragraph", "story")
_FOR_THE_TEMPLATE = ("history", "tools", "documents", "chat_template_kwargs")
_YES_OR_NO = {"false": 0, "no": 0, "0": 0, "true": 1, "yes": 1, "1": 1}
_WORKED_SOLUTION = re.compile(r"\n#### \S+\s*$")


class TaskItem(NamedTuple):
    prompt: str | Conversation
    choices: list[str]  # only the answer, if that is fixed
    readings: dict[Form, int]  # of the answer; empty if it is fixed
    instruction: str = ""  # comes before a prompt that is text, or is the system prompt
    is_published: bool = True  # a space then always comes before a choice, as in lm-evaluation-harness
    is_lettered: bool = False  # the prompt lists the choices, and their letters are scored
    ending: str | None = None  # where each choice completes the prompt, the text that is scored after it


def item_of(record: TaskRecord, file: str) -> TaskItem:
    """Take the fields that make up the question out of the record."""
    if "endings" in record:
        item = _hellaswag(record)
    elif "answerkey" in record.spellings:
        item = _with_labelled_choices(record)
    elif {"goal", "sol1"} <= record.spellings.keys():
        solutions = _numbered(record, "sol")
        item = TaskItem(f"Question: {record.text('goal')}\nAnswer:", solutions, _readings(record, solutions))
    elif {"sentence", "option1"} <= record.spellings.keys():
        item = _winogrande(record)
    elif _is_boolq(record):
        answer = _YES_OR_NO[fold(record.take(record.first(_ANSWERS)))]
        item = TaskItem(f"Question: {record.text('question')}?\nAnswer:", ["no", "yes"], {"an index": answer})
    elif "question" in record and "prompt" not in record and record.first((*LISTS_OF_CHOICES, "a", "b")):
        item = _mmlu(record, file)
    else:
        item = _generic_item(record)
    prompt, instruction = with_its_context(record, item.prompt, item.instruction)
    return item._replace(prompt=prompt, instruction=instruction)


def prompt_of(record: TaskRecord) -> str | Conversation:
    """Take the prompt out of the record. Any fields that follow it in training, such as `input`, follow it here."""
    if (
        key := record.first(TASK_PROMPTS) or next((key for key in TASK_PROMPTS if key in record.spellings), None)
    ) is None:
        found = ", ".join(str(name)[:40] for name in list(record.spellings.values())[:30]) or "none"
        raise BadItem(
            f"there is no prompt, and it is no record of a known benchmark; its fields are: {found}. "
            f"{NAME_A_TASKS_FIELDS}"
        )
    if isinstance(messages_in(record.peek(key)), list):
        return _conversation({"prompt": record.take(key)}, {"prompt": record.spellings[key]})
    return "\n\n".join([record.text(key), *(record.text(each) for each in ("input", "context") if each in record)])


def with_its_context(
    record: TaskRecord, prompt: str | Conversation, instruction: str = ""
) -> tuple[str | Conversation, str]:
    """Add the record's passage, system prompt, history and tools. Returns the prompt and the instruction."""
    passages = "".join(f"{record.text(key)}\n" for key in (*_PASSAGES, "context", "input") if key in record)
    stated = [record.text(key) for key in (*NAMES["system"], "instruction") if key in record]
    instruction = "\n\n".join(filter(None, [*stated, instruction]))
    found = {part: key for part in _FOR_THE_TEMPLATE if (key := record.first(NAMES[part]))}
    values = {part: value for part, key in found.items() if not is_absent(value := record.take(key))}
    if isinstance(prompt, str) and not values:
        return passages + prompt, instruction
    *earlier, last = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt.messages
    values |= {"prompt": [*earlier, last | {"content": passages + last["content"]}], "system": instruction}
    names = {part: record.spellings[key] for part, key in found.items()}
    return _conversation(values, names | {"prompt": "prompt", "system": "system"}), ""


def _conversation(values: dict[str, Any], names: dict[str, Any]) -> Conversation:
    """Read the turns before an answer, as they would be read for training."""
    try:
        whole = read_conversation(values | {"completion": "."}, names | {"completion": "answer"}, Turns(set(), set()))
    except UnreadableValue as error:
        raise BadItem(str(error)) from None
    assert isinstance(whole, Conversation)
    return Conversation(whole.messages[:-1], [], whole.variables)


def _readings(record: TaskRecord, choices: list[str]) -> dict[Form, int]:
    key = record.first(_ANSWERS) or next((key for key in _ANSWERS if key in record.spellings), "answer")
    return readings_of(record.take(key), key, choices)


def _generic_item(record: TaskRecord) -> TaskItem:
    is_published = "query" in record and "gold" in record  # as lm-evaluation-harness and llm-foundry store their tasks
    prompt = prompt_of(record)
    if choices := _listed_choices(record):
        return TaskItem(prompt, choices, _readings(record, choices), is_published=is_published)
    answer = record.text(record.first(_ANSWERS) or "answer")
    if _WORKED_SOLUTION.search(answer):
        raise BadItem(
            "the answer is a worked solution with its result after ####, as in GSM8K. Its accuracy needs a generated "
            "solution, so give the task `score: final_number`, or add `--score final_number` to `packtrain eval`"
        )
    return TaskItem(prompt, [answer], {}, is_published=False)


def _listed_choices(record: TaskRecord) -> list[str]:
    """Return the choices from a list, or from the columns A, B, C and so on. The last columns may be empty."""
    if key := record.first(LISTS_OF_CHOICES):
        return choices_of(record.take(key), may_be_empty="question" in record)
    columns = list(itertools.takewhile(record.spellings.__contains__, LETTERS.lower()))
    while columns and columns[-1] not in record:
        columns.pop()
    cells = [record.take(letter) for letter in columns]
    return choices_of(["" if cell is None else cell for cell in cells], may_be_empty=True) if cells else []


def _lettered(question: str, options: list[str], readings: dict[Form, int], instruction: str = "") -> TaskItem:
    if len(options) > len(LETTERS):
        raise BadItem(f"there are {len(options)} choices, and only {len(LETTERS)} letters; name the question prompt")
    listed = "".join(f"{letter}. {option}\n" for letter, option in zip(LETTERS, options, strict=False))
    return TaskItem(
        f"{question}\n{listed}Answer:", list(LETTERS[: len(options)]), readings, instruction, is_lettered=True
    )


def _mmlu(record: TaskRecord, file: str) -> TaskItem:
    options = choices_of(_listed_choices(record), may_be_empty=True)
    in_the_name = re.fullmatch(r"(?:\d+-)?(\w+)_(?:test|val|dev)\.[ct]sv", PurePosixPath(file).name)
    subject = str(record.take("subject") or (in_the_name[1] if in_the_name else "")).replace("_", " ")
    instruction = subject and f"The following are multiple choice questions (with answers) about {subject}."
    return _lettered(record.text("question").strip(), options, _readings(record, options), instruction)


def _with_labelled_choices(record: TaskRecord) -> TaskItem:
    """Read a record of ARC, OpenBookQA or CommonsenseQA, as the hub has them or as their authors published them."""
    nested = unpacked(record.peek("question"))
    nested = nested if isinstance(nested, dict) and record.take("question") else {}
    given = unpacked(nested.get("choices") or record.take("choices"))
    if isinstance(given, list) and all(isinstance(each, dict) for each in given):
        given = {key: [each.get(key) for each in given] for key in ("text", "label")}
    if not isinstance(given, dict):
        raise BadItem("beside an answerKey, the choices need a text and a label each")
    choices = choices_of(given.get("text"))
    labels = [label.strip() for label in choices_of(given.get("label"))]
    if (key := record.text("answerkey").strip()) not in labels[: len(choices)]:
        raise BadItem(f"the answerKey {key[:40]} is none of the labels {', '.join(labels)[:200]}; correct it")
    readings: dict[Form, int] = {"an index": labels.index(key)}
    if "question_stem" in record:
        return TaskItem(record.text("question_stem"), choices, readings)
    question = text_of(nested.get("stem"), "stem") if nested else record.text("question")
    if "question_concept" in record or "question_concept" in nested:
        return _lettered(f"Question: {question.strip()}", choices, readings)
    return TaskItem(f"Question: {question}\nAnswer:", choices, readings)


def _hellaswag(record: TaskRecord) -> TaskItem:
    def without_markup(text: str) -> str:
        """Remove WikiHow's markup, which stands in brackets."""
        return re.sub(r"\[[^\]\n]*\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    beginning = record.text("ctx_b") if "ctx_b" in record else ""
    prompt = f"{record.text('activity_label')}: {record.text('ctx_a')} {beginning.capitalize()}"
    record.take("ctx")  # the two parts, joined
    endings = [without_markup(each) for each in choices_of(record.take("endings"))]
    return TaskItem(without_markup(prompt), endings, _readings(record, endings))


def _numbered(record: TaskRecord, stem: str) -> list[str]:
    """Take the fields STEM1, STEM2 and so on."""
    choices = list[str]()
    while f"{stem}{len(choices) + 1}" in record:
        choices.append(record.text(f"{stem}{len(choices) + 1}"))
    return choices_of(choices)


def _winogrande(record: TaskRecord) -> TaskItem:
    """Read a record of WinoGrande.

    Each option fills the blank, and the rest of the sentence is scored after it. The answer counts from 1.
    """
    beginning, blank, ending = record.text("sentence").partition("_")
    options = _numbered(record, "option")
    answer = record.text("answer").strip().removesuffix(".0")
    numbers = [str(number + 1) for number in range(len(options))]
    if not (blank and ending.strip()):
        raise BadItem("the sentence needs a _ for the option, with some text after it")
    if answer not in numbers:
        raise BadItem(f"the answer {answer[:40]} is no option's number; use {' or '.join(numbers)}")
    return TaskItem(beginning, options, {"an index": numbers.index(answer)}, ending=ending.strip())


def _is_boolq(record: TaskRecord) -> bool:
    """Return whether the record is one of BoolQ's.

    SuperGLUE's copy has a `label` of 0 or 1, and the original an `answer` that is true or false.
    """
    if (
        "passage" not in record.spellings
        or "question" not in record
        or record.first((*LISTS_OF_CHOICES, "a", "prompt"))
    ):
        return False
    if "answer" in record:
        return fold(record.peek("answer")) in ("true", "false")
    if fold(record.peek("label")) == "-1":
        raise BadItem("the label is -1; use a split that has the answers")
    return fold(record.peek("label")) in _YES_OR_NO
