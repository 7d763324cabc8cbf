"""From the names of a record's fields to the part that each one plays."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from packtrain.data.documents.records import Broken, fold
from packtrain.plugins.objectives import DESIRABLE
from packtrain.recipe.data import Source, SourceWithNumbers
from packtrain.recipe.evaluation import TaskSource


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# The usual names for each part, which are those of a source's `columns`. Of several, the first counts.
NAMES = {
    "text": _words("text content"),
    "input_ids": _words("input_ids tokens token_ids"),
    "labels": _words("labels label_ids label"),
    "attention_mask": _words("attention_mask"),
    "messages": _words("messages conversations conversation dialogue dialog chat"),
    "segments": _words("segments"),
    "prompt": _words("prompt instruction question query problem input inputs"),
    "completion": _words("completion output response solution answer outputs target targets"),
    "input": _words("input"),
    "context": _words("context"),
    "system": _words("system system_prompt system_message"),
    "history": _words("history chat_history"),
    "tools": _words("tools functions"),
    "reasoning": _words("reasoning_content reasoning thinking"),
    "label": _words("label kto_tag"),
    "weight": _words("weight loss_weight sample_weight"),
    "documents": _words("documents"),
    "controls": _words("controls"),
    "chat_template_kwargs": _words("chat_template_kwargs"),
}
_LABELS = (*NAMES["label"], "desirable")
TASK_PROMPTS = _words("prompt question query problem instruction messages")
LOSS_MASKS = _words(
    "loss_mask loss_masks completion_mask assistant_masks assistant_mask assistant_tokens_mask response_mask "
    "action_mask label_mask target_mask train_mask loss_scale loss_weights"
)
POSITIONS = _words("position_ids seq_lengths cu_seqlens mask")  # `mask` means opposite things to different trainers
_BESIDE_CHAT = _words("system history tools reasoning label weight documents controls chat_template_kwargs")
# Where a record fits several shapes, the first counts. Text often has the loosest names beside it.
_SHAPES: tuple[dict[str, tuple[str, ...]], ...] = (
    {"messages": NAMES["messages"][:3]},
    {"prompt": ("prompt",), "completion": ("completion", "response")},
    {"prompt": ("instruction",), "completion": ("output", "response")},
    {"text": NAMES["text"]},
    {"input_ids": NAMES["input_ids"]},
    {"prompt": NAMES["prompt"], "completion": NAMES["completion"]},
    {"messages": NAMES["messages"]},
    {"segments": NAMES["segments"]},
)

_CHOSEN = _words("chosen chosen_messages chosen_response chosen_input_ids preferred_output")
_REJECTED = _words("rejected rejected_messages rejected_response rejected_input_ids non_preferred_output")
_PAIR = (
    "belongs to a preference pair, which needs objective.kind: dpo. To train the preferred answer alone, give the "
    "source `columns: {completion: FIELD}`, or `columns: {messages: FIELD}` if it holds the whole conversation"
)
_ROLLOUT = (
    "belongs to a rollout for reinforcement learning, and this objective would train every answer alike. Use "
    "objective.kind: policy, or a class of your own that names it in its `fields`"
)
_MEDIA = "holds a video, a sound or processed pixels, which Packtrain cannot train on"
NEEDS_A_TOWER = "which needs an image-text model as model.source, and model.vision set to frozen, projector or all"
_IMAGE = f"holds an image, {NEEDS_A_TOWER}"
_CHOICES = (
    "holds the choices of a multiple-choice question, which the prompt would lack. Write them into the prompt, with "
    "the text to be trained as the answer"
)
NAME_A_TASKS_FIELDS = "Name them with the task's `columns: {prompt: FIELD, choices: FIELD, answer: FIELD}`"
IMAGE_FIELDS = _words("images image image_url")
MEDIA_FIELDS = (*IMAGE_FIELDS, *_words("pixel_values video videos audio audios"))
UNTRAINABLE = {
    **dict.fromkeys(_words("choices options answer_choices endings option_a choice_a opa"), _CHOICES),
    **dict.fromkeys((*_CHOSEN, *_REJECTED), _PAIR),
    **dict.fromkeys(_words("reward rewards reward_model advantage advantages logprobs old_log_probs"), _ROLLOUT),
    "completions": "holds several answers or steps to be scored, which Packtrain cannot train",
    **dict.fromkeys(MEDIA_FIELDS, _MEDIA),
    **dict.fromkeys(IMAGE_FIELDS, _IMAGE),
}


@dataclass(frozen=True)
class Fields:
    shape: str  # in words, for the report
    parts: dict[str, Any]  # by part, the field's name as the record spells it
    untrainable: list[Any]  # a record is refused if one of these holds anything
    numbers: dict[str, Any] = field(default_factory=dict)  # by the objective's name for each, the record's spelling

    @property
    def is_chat(self) -> bool:
        return not self.parts.keys().isdisjoint(("messages", "prompt", "segments"))


class _Names:
    def __init__(self, names: Iterable[Any], source: Source) -> None:
        self.source = source
        self.spellings = dict[str, list[Any]]()
        passed_over = {fold(key) for key, name in source.columns.items() if name is None}
        for name in names:
            if fold(name) not in passed_over:
                self.spellings.setdefault(fold(name), []).append(name)
        self.parts: dict[str, Any] = {}
        self.is_ambiguous = False

    def find(self, usual: Iterable[str], taken: Iterable[Any] = ()) -> Any:
        found = (self.spellings[name] for name in usual if name in self.spellings)
        names = next((each for each in found if each[0] not in (*self.parts.values(), *taken)), [None])
        self.is_ambiguous |= len(names) > 1
        return names[0]

    def take_stated(self, part: str, name: str) -> bool:
        names = self.spellings.get(fold(name), [])
        names = [name] if names.count(name) == 1 else names
        if len(names) == 1:
            self.parts[part] = names[0]
        return len(names) == 1

    def take(self, *parts: str) -> None:
        for part in parts:
            if part not in self.parts and (name := self.find(NAMES.get(part, (part,)))) is not None:
                self.parts[part] = name

    def take_pair(self) -> bool:
        """Find the fields of a preference pair, and return whether both answers are there.

        Beside a rejected answer alone, the conversation or the completion is the chosen one.
        """
        whole = NAMES["messages"][:3]
        usual = {"rejected": _REJECTED, "chosen": (*_CHOSEN, *whole, *NAMES["completion"])}
        for part, names in usual.items():
            if part not in self.parts and (name := self.find(each for each in names if "_ids" not in each)) is not None:
                self.parts[part] = name
        if not self.parts.keys() & {"prompt", "messages"}:
            self.take("prompt")
        if "prompt" not in self.parts:
            self.take("messages")
        return self.parts.keys() >= {"chosen", "rejected"}

    def take_shape(self) -> bool:
        parts = self.parts
        wanted = self.source.format
        if wanted == "pairs":
            return self.take_pair()
        if "completion" in parts and "prompt" not in parts:
            self.take("messages")
        if parts.keys() & {"text", "input_ids", "messages", "segments", "field"}:
            return True
        if parts.keys() & {"prompt", "completion"}:
            self.take("prompt", "completion")
            return parts.keys() >= {"prompt", "completion"}
        for shape in _SHAPES:
            if wanted and (wanted == "text") != bool(shape.keys() & {"text", "input_ids"}):
                continue
            if all(self.spellings.keys() & usual for usual in shape.values()):
                parts |= {part: self.find(usual) for part, usual in shape.items()}
                return None not in parts.values()
        return False


def choose_fields(names: Iterable[Any], source: Source) -> Fields | None:
    """Work out the part that each of a record's fields plays.

    Return None if the record has no shape that is known, or has one of its fields twice.
    """
    if isinstance(source, TaskSource):
        names = list(names)
        asking = {*TASK_PROMPTS, "endings", "goal", "question_stem", "sentence", fold(source.columns.get("prompt"))}
        is_a_question = asking & set(map(fold, names))
        return Fields("a task", {str(name): name for name in names}, []) if is_a_question else None
    found = _Names(names, source)
    stated = {part: name for part, name in source.columns.items() if name is not None}
    numbers = {}
    if isinstance(source, SourceWithNumbers):
        spelt = {name: found.spellings.pop(fold(name), []) for name in (*source.numbers, *source.optional)}
        if DESIRABLE in spelt:
            usual = [fold(stated.pop("label"))] if "label" in stated else _LABELS
            spelt[DESIRABLE] = spelt[DESIRABLE] or next(filter(None, (found.spellings.pop(n, []) for n in usual)), [])
        found.is_ambiguous = any(len(each) > 1 for each in spelt.values())
        numbers = {name: each[0] for name, each in spelt.items() if each}
        if "input_ids" in found.spellings and not (stated or source.field or source.format in ("chat", "pairs")):
            found.take("input_ids")
    if source.field:  # its value tells what it is, unless its name does
        part = next((each for each in ("messages", "input_ids") if fold(source.field) in NAMES[each]), "field")
        stated["messages" if source.format == "chat" else part] = source.field
    if not (all(found.take_stated(part, name) for part, name in stated.items()) and found.take_shape()):
        return None
    parts = found.parts
    main = ("text", "input_ids", "messages", "segments", "field", "prompt", "completion", "chosen", "rejected")
    shape = " and ".join(str(parts[part]) for part in main if part in parts)
    if "text" in parts and not stated and found.spellings.keys() & {"labels", *LOSS_MASKS}:
        found.take("input_ids")
    if "prompt" in parts:
        found.take("input", "context")
    if "messages" in parts and "chosen" not in parts:
        found.take("completion")
    if "chosen" in parts:
        found.take(*(part for part in _BESIDE_CHAT if part not in ("label", "reasoning")))
    elif parts.keys() & {"messages", "prompt", "field"} and source.format != "text":
        found.take(*_BESIDE_CHAT)
    if parts.keys() & {"input_ids", "field"}:
        found.take("labels", "attention_mask", *LOSS_MASKS, *POSITIONS)
    picks_one = any(UNTRAINABLE.get(fold(name)) == _PAIR for name in parts.values())
    harmless = {_PAIR: picks_one, _CHOICES: "prompt" not in parts}
    harmless[_ROLLOUT] = isinstance(source, SourceWithNumbers) and source.may_hold_rollouts
    untrainable = [
        spelt[0]
        for name, spelt in found.spellings.items()
        if name in UNTRAINABLE and spelt[0] not in parts.values() and not harmless.get(UNTRAINABLE[name])
    ]
    untrainable += [parts["images"]] if "images" in parts else []
    return None if found.is_ambiguous else Fields(shape, parts, [] if "text" in parts else untrainable, numbers)


def fields_to_read(names: Iterable[Any], fields: Fields) -> list[Any]:
    """Return the columns of a table that must be read.

    Where a table merges several chat shapes, each row fills only the columns of its own shape.
    """
    wanted = {*fields.parts.values(), *fields.untrainable, *fields.numbers.values()}
    others = {name for part in ("messages", "prompt", "completion", "context") for name in NAMES[part]}
    return [name for name in names if name in wanted or (fields.is_chat and fold(name) in others)]


def refusal(name: Any) -> str:
    return f"the field {name} {UNTRAINABLE.get(fold(name), _IMAGE)}; `columns: {{{name}: null}}` passes over the field"


def missing_field(names: Iterable[Any], source: Source) -> Broken:
    names = list(names)
    stated = [name for name in (source.field, *source.columns.values()) if name]
    listed = ", ".join([str(name)[:40] for name in names][:30]) or "none"
    folded = set(map(fold, names))
    if isinstance(source, TaskSource):
        return Broken(f"there is no prompt or question; the fields found are: {listed}. {NAME_A_TASKS_FIELDS}")
    if source.format == "pairs":
        return Broken(
            f"there is no chosen and rejected answer, which this objective trains on; the fields found are: {listed}. "
            "Name them with the source's `columns: {prompt: FIELD, chosen: FIELD, rejected: FIELD}`"
        )
    reads_rollouts = isinstance(source, SourceWithNumbers) and source.may_hold_rollouts
    refused = {name for name, why in UNTRAINABLE.items() if not (reads_rollouts and why == _ROLLOUT)}
    if not stated and (name := next((each for each in names if fold(each) in refused), None)):
        return Broken(f"the field {name} {UNTRAINABLE[fold(name)]}. The fields found are: {listed}")
    if not stated and folded & set(NAMES["prompt"]) and not folded & {*NAMES["completion"], *NAMES["text"]}:
        return Broken(
            f"there is a prompt but no answer to train; the fields found are: {listed}. Name the answer with the "
            "source's `columns: {completion: FIELD}`, or a text with its `field`"
        )
    absent = next((name for name in stated if fold(name) not in folded), source.field)
    wanted = f"field {absent}" if absent else f"field that holds {source.format or 'text or chat'}"
    return Broken(
        f"there is no single {wanted}; the fields found are: {listed}. Name one in the source's `field`, or several "
        "in its `columns`"
    )
