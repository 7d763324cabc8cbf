"""Axolotl's datasets and their prompt formats."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from packtrain.errors import InputError
from packtrain.tools.convert import hf_trainer
from packtrain.tools.convert.conversion import Conversion, changes_what_is_trained

_COLUMNS = {"field_messages": "messages", "field_chosen": "chosen", "field_rejected": "rejected"}
_READ_AS_THEY_ARE = ("chat_template", "completion", "pretrain", "bradley_terry.chat_template", "orpo.chat_template")
# Stanford Alpaca's prompt. It has a section for the record's input, which reaches a template as the system message.
_ALPACA_TEMPLATE = (
    "{{ bos_token or '' }}{% set has_input = messages[0].role == 'system' %}"
    "Below is an instruction that describes a task"
    "{% if has_input %}, paired with an input that provides further context{% endif %}"
    ". Write a response that appropriately completes the request."
    "{% for message in messages if message.role != 'system' %}{% if message.role == 'user' %}"
    "{{ '\\n\\n### Instruction:\\n' + message.content }}"
    "{% if has_input and loop.first %}{{ '\\n\\n### Input:\\n' + messages[0].content }}{% endif %}"
    "{{ '\\n\\n### Response:\\n' }}"
    "{% else %}{{ message.content + eos_token }}{% endif %}{% endfor %}"
)
_ALPACA_COLUMNS = {"prompt": "instruction", "system": "input", "completion": "output"}


def convert_datasets(it: Conversion) -> None:
    name = "pretraining_dataset" if it.get("pretraining_dataset") else "datasets"
    entries = it.get(name, [])
    entries = [{"path": entries}] if isinstance(entries, str) and name == "pretraining_dataset" else entries
    if not isinstance(entries, list) or not all(isinstance(each, dict) and each.get("path") for each in entries):
        raise InputError(f"{it.place(name)}: {name} must be a list, and each entry needs a path")
    usual = "pretrain" if name == "pretraining_dataset" else "chat_template" if it.get("rl") == "grpo" else "alpaca"
    formats = [str(each.get("type", usual)) for each in entries]
    is_alpaca = set(formats) == {"alpaca"} and it.keys["objective.kind"] == "lm"
    template = "chat_template_jinja" if "chat_template_jinja" in it else "chat_template"
    if is_alpaca:
        it.keys["data.chat_template"] = _ALPACA_TEMPLATE
        text = "it is Alpaca's prompt; remove its bos_token if the tokenizer has one but does not begin a text with it"
        it.note("to do", "data.chat_template", text)
        if template in it:
            it.note("no effect", template, "the datasets are trained in Alpaca's prompt")
    else:
        hf_trainer.template(it, template)
    sources = [_source(it, name, dict(each)) for each in entries]
    for source, prompt_format in zip(sources, formats, strict=True):
        path = source.get("path") or source["hub"]
        if is_alpaca:
            source["columns"] = dict(_ALPACA_COLUMNS)
        elif it.get("rl") == "grpo" and not prompt_format.startswith("chat_template"):
            it.note(
                "to do", name, f"{path}: {prompt_format[:60]} is not run; apply it, and give each record its prompt"
            )
        elif not prompt_format.startswith(_READ_AS_THEY_ARE):
            text = f"{path}: the model's chat template takes the place of the prompt format {prompt_format[:40]}"
            it.unsupported(name, text)
    if sources:
        it.keys["data.sources"] = sources
    if name == "pretraining_dataset":
        it.unsupported(name, "it is read whole and shuffled, and not streamed; take a part with split: train[:N]")
    if it.get("train_on_inputs") and formats and set(formats) <= {"pretrain", "completion"}:
        it.note("no effect", "train_on_inputs", "a text is trained in full")


def _source(it: Conversion, name: str, entry: dict[str, Any]) -> dict[str, Any]:
    path = str(entry.pop("path"))
    is_local = os.path.exists(path) or Path(path).suffix[1:].isalpha() or path.startswith((".", "/")) or "://" in path
    source: dict[str, Any] = {"path" if is_local else "hub": path}
    names = {"field": "field", "text_column": "field", "split": "split"}
    names |= {} if is_local else {"name": "config", "revision": "revision"}
    source |= {ours: entry.pop(theirs) for theirs, ours in names.items() if theirs in entry}
    if columns := {ours: entry.pop(theirs) for theirs, ours in _COLUMNS.items() if theirs in entry}:
        source["columns"] = columns
    if masks := [key for key, value in entry.items() if changes_what_is_trained(key, value)]:
        it.unconverted(name, f"{path}: {', '.join(masks)} chooses other tokens to train than the answers")
    if rest := [key for key, value in entry.items() if key not in masks and not _is_as_here(key, value)]:
        it.unsupported(name, f"{path}: not translated: {', '.join(rest)}; check it with `packtrain data show`")
    return source


def _is_as_here(key: str, value: Any) -> bool:
    """Return whether this key of a dataset says only what Packtrain recognises from the records themselves."""
    if key == "message_property_mappings" and isinstance(value, dict):
        return all(hf_trainer.is_usual_name(part, name) for part, name in value.items())
    if key == "roles" and isinstance(value, dict):
        return all(
            isinstance(names, list) and all(hf_trainer.is_usual_name(role, name) for name in names)
            for role, names in value.items()
        )
    if key in ("message_field_role", "message_field_content", "field_thinking"):
        return hf_trainer.is_usual_name(key.rpartition("_")[2], value)
    return value is None or key in ("type", "ds_type", "template_thinking_key")
