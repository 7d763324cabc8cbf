"""The recipe's `data` and `batch` sections."""

from __future__ import annotations

import os
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from packtrain.recipe.sections import (
    Count,
    Encoding,
    Natural,
    NonNegative,
    Section,
    Share,
    Text,
)

IN_MEMORY = "<a dataset given to the SDK>"
_COLUMN_PARTS = (
    "text", "input_ids", "labels", "attention_mask", "loss_mask", "messages", "segments", "prompt", "completion",
    "input", "context", "system", "history", "tools", "reasoning", "label", "weight", "documents", "chosen", "rejected",
    "images",
)  # fmt: skip


def is_dataset(value: object) -> bool:
    """Return whether the value is a Hugging Face or Ray Data dataset, without importing either library."""
    return hasattr(value, "column_names") or hasattr(value, "map_batches")


Columns = dict[Annotated[Text, Field(pattern=r"\S")], Text | None]


class Source(Section):
    parts: ClassVar[tuple[str, ...]] = _COLUMN_PARTS  # that `columns` can name

    path: Text | None = None
    hub: Text | None = None
    name: Annotated[Text, Field(max_length=100)] | None = None
    config: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    dataset: Any = Field(default=None, exclude=True, repr=False)
    field: Text | None = None
    columns: Columns = Field(default_factory=dict)
    format: Literal["text", "chat", "pairs"] | None = None
    document: Literal["line", "paragraph", "file"] | None = None
    encoding: Encoding | None = None
    image_folder: Text | None = None  # where relative paths of images start, itself relative to the records' file
    weight: NonNegative | None = None

    @classmethod
    def _expand(cls, raw: Any) -> Any:
        if isinstance(raw, str | os.PathLike) or is_dataset(raw):
            raw = {"path": raw}
        if isinstance(raw, dict):
            for key in ("path", "dataset"):
                if is_dataset(raw.get(key)):
                    return raw | {"path": IN_MEMORY, "dataset": raw[key]}
        return raw

    @field_validator("columns")
    @classmethod
    def known_parts(cls, columns: dict[str, str | None]) -> dict[str, str | None]:
        columns = {part.strip().lower(): name for part, name in columns.items()}
        if unknown := [part for part, name in columns.items() if name is not None and part not in cls.parts]:
            raise ValueError(f"has {unknown[0]}, which is no part of a record; the parts are {', '.join(cls.parts)}")
        return columns

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.dataset is not None and self.path != IN_MEMORY:
            raise ValueError("dataset takes a Hugging Face or Ray dataset in the SDK; name a hub dataset with hub")
        if (self.path is None) == (self.hub is None):
            raise ValueError("needs either a path or a hub dataset's name")
        if self.path and (self.config or self.revision):
            raise ValueError("config and revision belong to a hub dataset; write hub instead of path")
        return self

    @property
    def passes_over_images(self) -> bool:
        return any(name is None and "image" in part for part, name in self.columns.items())

    @property
    def is_ray_dataset(self) -> bool:
        return hasattr(self.dataset, "map_batches")

    @property
    def origin(self) -> str:
        return self.path or self.hub or ""


class SourceWithNumbers(Source):
    """As it is read for an objective that takes numbers from each record. Token ids count before any other shape."""

    numbers: tuple[str, ...] = ()  # their names
    optional: tuple[str, ...] = ()  # of further ones, which a record may lack
    may_hold_rollouts: bool = True  # whether a reward or the like may be left unread


LONGEST_SAMPLE = 1 << 24


class Data(Section):
    """What the run trains and validates on, and where the tokens are kept."""

    sources: tuple[Source, ...] = ()
    """The files, folders or hub datasets to train on. [Data](data.md#sources) describes a source's keys. It decides the
    result."""
    seq_len: Annotated[Count, Field(ge=2, le=LONGEST_SAMPLE)] = 2048
    """The number of tokens in a sample, up to 16,777,216. It decides the result."""
    validation: Share | tuple[Source, ...] = 0.0
    """The share of the records to hold out. Such a share decides the result. It may instead be a list of sources,
    whose
    documents are [left out of training](data.md#validation)."""
    chat_template: Text | None = None
    """`chatml`, Jinja text, or a file of Jinja. The default is the tokenizer's template. It decides the result."""
    overlong: Literal["truncate", "drop", "error"] | None = None
    """What happens to a conversation, a pair or a masked record that is [longer than a sample](data.md#packing). The
    default is `error`. It decides the result."""
    broken: Literal["error", "skip"] = "error"
    """With `skip`, Packtrain passes over records that cannot be read, and counts them."""
    max_image_pixels: Count | None = None
    """An [image](training-on-images.md#records) with more pixels is refused without being decoded. The default is 64
    million."""
    cache: Text | None = None
    """The token cache's local folder. The default is `$PACKTRAIN_CACHE`, or else `~/.cache/packtrain`."""
    store: Text | None = None
    """A folder or URI for the [token store](data.md#the-token-store), which runs may share. The default is
    `run.dir`."""
    disk_budget_gb: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """How many GB of fetched tokens a node may keep. The default is 17, or a tenth of a smaller disk."""
    skip: tuple[tuple[Count, Count], ...] = ()
    """`[first, last]` ranges of iterations whose samples are [passed over](steering.md#going-back)."""
    selection_version: Literal[1, 2, 3] | None = None
    """The version of the rules that hold out and order the samples, which is 3 for a new run. Packtrain writes 1 or 2
    for a run of an earlier release, so that it keeps [its samples](upgrading.md#what-stays-as-it-was). It decides the
    result."""
    keep_steps: Natural | None = None
    """With `rollouts` or in your own loop, how many of the latest [steps are stored](own-loop.md#stored-steps). By
    default all are."""
    replay: Text | None = None
    """A run whose [stored steps](own-loop.md#stored-steps) are to be trained again."""

    @field_validator("skip", mode="before")
    @classmethod
    def _single_iterations(cls, raw: Any) -> Any:
        entries = raw if isinstance(raw, list | tuple) else [raw]
        if len(entries) == 2 and all(type(each) is int for each in entries) and abs(entries[1] - entries[0]) > 1:
            first, last = entries
            raise ValueError(
                f"could mean a range or two iterations; write [[{first}, {last}]] or [[{first}], [{last}]]"
            )
        listed = (each if isinstance(each, list | tuple) else [each] for each in entries)
        return [[*each, *each] if len(each) == 1 else each for each in listed]

    @field_validator("skip")
    @classmethod
    def _merged_ranges(cls, ranges: tuple[tuple[int, int], ...]) -> tuple[tuple[int, int], ...]:
        merged: list[tuple[int, int]] = []
        for first, last in sorted(ranges):
            if first > last:
                raise ValueError(f"has [{first}, {last}], but a range is [first, last]; use [{last}, {first}]")
            if merged and first <= merged[-1][1] + 1:
                first, earlier_last = merged.pop()
                last = max(last, earlier_last)
            merged.append((first, last))
        return tuple(merged)

    def skips(self, iteration: int) -> bool:
        return any(first <= iteration <= last for first, last in self.skip)

    @field_validator("sources", mode="before")
    @classmethod
    def _one_source(cls, raw: Any) -> Any:
        return raw if isinstance(raw, list | tuple) else [raw]

    @model_validator(mode="after")
    def _some_weight(self) -> Self:
        if self.sources and all(source.weight == 0 for source in self.sources):
            raise ValueError("every source has weight 0; give one a positive weight")
        return self

    @model_validator(mode="after")
    def _something_to_hold_out(self) -> Self:
        if not self.sources and self.validation and not isinstance(self.validation, tuple):
            raise ValueError("has no sources to hold a share of out; add them, or list the files to validate on")
        return self


LARGEST_BATCH = 1 << 24


class Batch(Section):
    """How many samples an iteration has, and how many of them a forward pass takes."""

    global_size: Annotated[Count, Field(le=LARGEST_BATCH)] = 32
    """The number of samples in an iteration, or with `rollouts` the number of prompts. It need not be a multiple of the
    replica count. It decides the result."""
    micro_size: Count | Literal["auto"] = "auto"
    """The number of samples in a forward pass. `auto` takes the largest useful size that fits by the memory
    estimate."""
