"""Transformers' renaming and reshaping of tensors between disk and memory, done a piece at a time.

Transformers' own functions work on a whole state dict. Here they get one group of tensors that belong together, or,
where each expert is stored by itself, one expert's.
"""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from packtrain_models.boxes import Box
from packtrain_models.errors import ModelError
from packtrain_models.from_transformers.skeleton import in_one_line, skeleton_to_read
from packtrain_models.parameters import ParameterTable, Shape
from packtrain_models.stored.tensors import ExportedTensor, ReadableTensor, ReadRows, StoredTensor


@dataclass(eq=False)
class _ConversionGroup:
    """The stored tensors that one of Transformers' converters turns into some of the model's tensors."""

    model: Any
    first_name: str
    converter: Any
    names: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by the converter's pattern

    def convert(self, get: Callable[[str], Tensor], expert: int | None = None) -> dict[str, Tensor]:
        """Run the converter on the tensors that `get` returns, or only on those of one expert."""
        converter = copy.deepcopy(self.converter)
        for pattern, names in self.names.items():
            for name in names if expert is None else names[expert : expert + 1]:
                converter.add_tensor(self.first_name, name, pattern, get(name))
        try:
            made = converter.convert(self.first_name, model=self.model, config=self.model.config)
        except Exception as error:
            raise ModelError(f"the stored tensors do not make {self.first_name} ({in_one_line(error)})") from None
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def output_shapes(self, shapes: Mapping[str, Shape]) -> tuple[dict[str, Shape], bool]:
        """Return the shapes of the converted tensors, and whether each expert can be converted by itself."""

        def shapes_of(expert: int | None) -> dict[str, Shape]:
            made = self.convert(lambda name: torch.empty(shapes[name], device="meta"), expert)
            return {name: tuple(tensor.shape) for name, tensor in made.items()}

        first = self.converter.operations[0]
        counts = {len(names) for names in self.names.values()}
        if isinstance(first, MergeModulelist) and first.dim == 0 and len(counts) == 1:
            of_one = shapes_of(0)
            if all(shape[0] == 1 for shape in of_one.values()):
                return {name: (*counts, *shape[1:]) for name, shape in of_one.items()}, True
        return shapes_of(None), False


def group_by_rule(model: Any, names: Sequence[str]) -> tuple[dict[str, str], list[_ConversionGroup], list[Any]]:
    """Sort stored tensors by the conversion rule that applies to them.

    Returns the new names of those that are only renamed, the groups of the others, and the rules that were used.
    """
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    known = model.state_dict()
    renamed = {}
    groups: dict[str, _ConversionGroup] = {}
    for name in sorted(names, key=dot_natural_key):
        new, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, known)
        if new not in known and name in known:
            renamed[name] = name
        elif pattern is None or new not in known:
            renamed[name] = new if new in known else name
        else:
            groups.setdefault(new, _ConversionGroup(model, new, by_pattern[pattern])).names[pattern].append(name)
    return renamed, list(groups.values()), [rule for rule in rules if rule.was_used()]


@dataclass(frozen=True, eq=False)
class _Converted:
    """A `ReadableTensor` that a converter makes from stored tensors as it is read."""

    name: str
    shape: Shape
    parts: Sequence[StoredTensor]
    by_expert: bool
    convert: Callable[[int | None], Mapping[str, Tensor]]

    def read(self, start: int, stop: int) -> Tensor:
        if self.by_expert:
            return torch.cat([self.convert(expert)[self.name] for expert in range(start, min(stop, self.shape[0]))])
        return self.convert(None)[self.name][start:stop]


def in_memory(written: str, stored: Mapping[str, StoredTensor]) -> dict[str, ReadableTensor]:
    """Return the stored tensors with the names and the shapes that they have in the model of the config `written`."""
    skeleton = skeleton_to_read(written)
    renamed, groups, _ = group_by_rule(skeleton.model, list(stored))
    tensors: dict[str, ReadableTensor] = {new: stored[name] for name, new in renamed.items()}
    shapes = {name: tensor.shape for name, tensor in stored.items()}

    @functools.lru_cache(maxsize=1)  # a rank reads one tensor's slices in turn
    def convert(group: _ConversionGroup, expert: int | None) -> dict[str, Tensor]:
        return group.convert(lambda name: stored[name].read(0, 1 << 62).reshape(shapes[name]), expert)

    for group in groups:
        made, by_expert = group.output_shapes(shapes)
        parts = [stored[name] for names in group.names.values() for name in names]
        for name, shape in made.items():
            tensors[name] = _Converted(name, shape, parts, by_expert, functools.partial(convert, group))
    for name, aliases in skeleton.aliases.items():
        if found := [
            tensors.pop(alias) for alias in aliases if alias in tensors and alias != f"{skeleton.head}.weight"
        ]:
            tensors[name] = found[0]
    return tensors


def on_disk(
    written: str, table: ParameterTable, read: ReadRows, like: Collection[str] | None
) -> dict[str, ExportedTensor]:
    """Return the table's tensors with the names and the shapes that Transformers would save them in.

    With `like`, only the conversions that loading tensors of those names would need are undone.
    """
    skeleton = skeleton_to_read(written)
    model = copy.copy(skeleton.model)
    if like is not None:
        model._weight_conversions = group_by_rule(skeleton.model, list(like))[2]
    empty = {name: torch.empty(spec.shape, device="meta") for name, spec in table.items()}
    shapes = {name: tuple(tensor.shape) for name, tensor in revert_weight_conversion(model, empty).items()}
    renamed, groups, _ = group_by_rule(skeleton.model, list(shapes))
    tensors = {name: ExportedTensor.from_table(new, table[new], read) for name, new in renamed.items() if new in table}
    covered = set(renamed.values())

    @functools.lru_cache(maxsize=1)
    def revert(names: tuple[str, ...], expert: int | None) -> dict[str, Tensor]:
        def values(name: str) -> Tensor:
            shape = table[name].shape
            full_box = Box.whole(shape)
            if expert is None:
                return read(name, full_box).view(shape)
            rows = full_box.bottom // shape[0]
            return read(name, full_box._replace(top=expert * rows, bottom=(expert + 1) * rows)).view(1, *shape[1:])

        return revert_weight_conversion(model, {name: values(name) for name in names})

    def values(names: tuple[str, ...], expert: int | None, key: str) -> Iterator[Tensor]:
        yield revert(names, expert)[key]

    for group in groups:
        made, by_expert = group.output_shapes(shapes)
        covered |= made.keys()
        names_by_pattern = list(group.names.values())
        places: list[tuple[int | None, str, str]] = [
            (None, name, name) for stored_names in names_by_pattern for name in stored_names
        ]
        if by_expert:  # one expert by itself comes out under the first one's names
            places = [
                (n, stored_names[n], stored_names[0])
                for n in range(len(names_by_pattern[0]))
                for stored_names in names_by_pattern
            ]
        for expert, name, key in places:
            tensors[name] = ExportedTensor(shapes[name], functools.partial(values, tuple(made), expert, key))
    if lost := [name for name in table if name not in covered]:
        raise ModelError(f"Transformers would not read {lost[0]} back from the name that it saves it under")
    return tensors
