"""The recipe's sections and their defaults. docs/recipes.md describes every key."""

from __future__ import annotations

import codecs
import difflib
import json
import math
import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError, PydanticSerializationError, to_jsonable_python

from packtrain_models.errors import ModelError
from packtrain_models.quantizations import quantization_named

IN_MEMORY = "<a dataset given to the SDK>"


def _no_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Count = Annotated[int, Field(ge=1, le=1 << 62), BeforeValidator(_no_flag)]
Natural = Annotated[int, Field(ge=0, le=1 << 62), BeforeValidator(_no_flag)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_no_flag)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_no_flag)]
Share = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_no_flag)]
ShareOfTheRun = Annotated[float, Field(gt=0, lt=1), BeforeValidator(_no_flag)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]


def _known_encoding(name: str) -> str:
    try:
        "".encode(codecs.lookup(name).name)
    except LookupError:
        raise ValueError("is not an encoding; try cp1252, latin-1, gbk or shift_jis") from None
    return name


Encoding = Annotated[Text, AfterValidator(_known_encoding)]


def _as_it_is_stored(options: dict[str, Any]) -> dict[str, Any]:
    """Turn tuples into lists and keys into text now, so that a first start and a continuation see the same values."""

    def constant(name: str) -> float:
        if name == "NaN":
            raise ValueError("holds a NaN, which cannot be compared with a stored run's value; use null")
        return float(name)

    try:
        return json.loads(json.dumps(to_jsonable_python(options)), parse_constant=constant)
    except PydanticSerializationError as error:
        raise ValueError(f"can hold only numbers, text, booleans, null, lists and mappings ({error})") from None


FreeForm = Annotated[dict[str, Any], AfterValidator(_as_it_is_stored)]


def built_in_or_class(kind: Any, built_in: Sequence[str]) -> str:
    kind = f"{kind.__module__}:{kind.__qualname__}" if isinstance(kind, type) else str(kind)
    if kind.lower() in built_in:
        return kind.lower()
    if not re.fullmatch(r"[\w.]+:[\w.]+", kind):
        raise ValueError(f"must be {', '.join(built_in)}, or package.module:Class")
    return kind


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        serialize_by_alias=True,
        ser_json_inf_nan="constants",
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, raw: Any) -> Any:
        """Refuse an unknown key with the nearest known one; a key without a value takes its default."""
        raw = cls._expand(raw)
        if not isinstance(raw, dict):
            return raw
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in raw:
            if key not in known:
                close = difflib.get_close_matches(str(key), known, n=1)
                hint = f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(known)}"
                raise PydanticCustomError("unknown_key", "unknown key; {hint}", {"key": key, "hint": hint})
        return {key: value for key, value in raw.items() if value is not None}

    @classmethod
    def _expand(cls, raw: Any) -> Any:
        """Write out a short form."""
        return raw


def _known_quantization(name: str) -> str:
    try:
        return quantization_named(name).name
    except ModelError as error:
        raise ValueError(str(error)) from None


class Model(Section):
    source: Text | None = None
    preset: Text | None = None
    config: FreeForm = Field(default_factory=dict)
    tokenizer: Text | None = None
    revision: Text | None = None
    tokenizer_revision: Text | None = None
    add_tokens: tuple[Text, ...] = ()
    reset_tokens: tuple[Text, ...] = ()
    trainable_token_ids: tuple[Natural, ...] | None = None  # by default, the end tokens that a frozen model cannot say
    freeze: tuple[Text, ...] = ()
    quantize: Annotated[str, AfterValidator(_known_quantization)] | None = None
    implementation: Literal["auto", "native", "transformers"] = "auto"
    vision: Literal["frozen", "projector", "all", "none"] | None = None  # by default frozen, if the data has images
    processor: FreeForm | None = None  # changes to the settings of the image processor
    code: Text | None = None
    code_path: Text | None = None

    @field_validator("code")
    @classmethod
    def _a_module(cls, name: str) -> str:
        if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
            raise ValueError("must be a module's name, as in an import; model.code_path is the folder that holds it")
        return name

    @field_validator("freeze", mode="before")
    @classmethod
    def _one_glob(cls, raw: Any) -> Any:
        return [raw] if isinstance(raw, str) else raw

    @property
    def reads_images(self) -> bool:
        return self.vision not in (None, "none")

    @property
    def how_it_is_built(self) -> dict[str, Any]:
        """The keys that a copy of the model in another folder needs too."""
        return self.model_dump(include={"implementation", "code", "code_path"})

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.source and self.preset:
            raise ValueError("has both source and preset; keep one")
        if self.code and self.implementation == "native":
            raise ValueError("has code, which is a model of Transformers', and implementation: native; keep one")
        if not (self.source or self.preset or self.config):
            raise ValueError("needs a source (a Hugging Face folder or hub id) or a preset")
        return self


class Lora(Section):
    """What is not stated comes from the adapter in `source`, if there is one."""

    rank: Annotated[Count, Field(le=4096)] | None = None
    alpha: Positive | None = None
    targets: tuple[Text, ...] = ()
    modules_to_save: tuple[Text, ...] = ()
    source: Text | None = None
    revision: Text | None = None
    dropout: Share | None = None
    rank_stabilized: bool | None = None

    @classmethod
    def _expand(cls, raw: Any) -> Any:
        return {} if raw is True else raw

    @field_validator("targets", "modules_to_save", mode="before")
    @classmethod
    def _one_name(cls, raw: Any, about: ValidationInfo) -> Any:
        return (
            []
            if about.field_name == "targets" and raw in ("all", "all-linear")
            else [raw]
            if isinstance(raw, str)
            else raw
        )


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
    sources: tuple[Source, ...] = ()  # none in a run whose rows come from the user's own loop
    seq_len: Annotated[Count, Field(ge=2, le=LONGEST_SAMPLE)] = 2048
    validation: Share | tuple[Source, ...] = 0.0
    chat_template: Text | None = None
    overlong: Literal["truncate", "drop", "error"] | None = None  # see `Recipe.overlong`
    broken: Literal["error", "skip"] = "error"
    max_image_pixels: Count | None = None
    cache: Text | None = None
    store: Text | None = None
    disk_budget_gb: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    skip: tuple[tuple[Count, Count], ...] = ()
    selection_version: Literal[1, 2, 3] | None = None
    keep_steps: Natural | None = None
    replay: Text | None = None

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
    global_size: Annotated[Count, Field(le=LARGEST_BATCH)] = 32
    micro_size: Count | Literal["auto"] = "auto"


MOST_CONTEXT_RANKS = 4096


def _as_a_range(size: int | tuple[int, int]) -> tuple[int, int]:
    return size if isinstance(size, tuple) else (size, size)


class Parallel(Section):
    """With `devices`, a key that the recipe omits is open: it reads as its default here, and the run chooses it."""

    devices: Count | tuple[Count, Count] | None = None
    accelerators: tuple[Text, ...] = ()
    tensor: Count = 1
    pipeline: Count = 1
    data: Count | tuple[Count, Count] = 1
    expert: Count = 1
    context: Annotated[Count, Field(le=MOST_CONTEXT_RANKS)] = 1
    zero: Literal[0, 1, 2, 3] = 1
    sequence: bool = False
    schedule: Literal["auto", "1f1b"] = "auto"

    @field_validator("zero", mode="before")
    @classmethod
    def _quoted_stage(cls, raw: Any) -> Any:
        return int(raw) if raw in ("0", "1", "2", "3") else _no_flag(raw)

    @property
    def replicas(self) -> tuple[int, int]:
        """The fewest and the most replicas that the run may have. Both are multiples of `expert`."""
        if self.devices is not None:  # at the stated sizes; a chosen layout may have larger replicas, and so fewer
            return self.device_range[0] // self.replica_size, self.device_range[1] // self.replica_size
        fewest, most = _as_a_range(self.data)
        return self.in_whole_steps(fewest), most - most % self.expert

    def in_whole_steps(self, replicas: int) -> int:
        """Round a number of replicas up to a multiple of `expert`."""
        return replicas + -replicas % self.expert

    @field_validator("accelerators", mode="before")
    @classmethod
    def _one_accelerator(cls, raw: Any) -> Any:
        return [raw] if isinstance(raw, str) else raw

    @property
    def replica_size(self) -> int:
        """The devices of one replica, at the sizes that the recipe states."""
        return self.tensor * self.context * self.pipeline

    @property
    def device_range(self) -> tuple[int, int]:
        """The fewest and the most devices that the run may have, whether the recipe counts devices or replicas.

        With `devices`, both are multiples of the product of the sizes that the recipe states.
        """
        replica = self.replica_size
        if self.devices is None:
            return replica * self.replicas[0], replica * self.replicas[1]
        fewest, most = _as_a_range(self.devices)
        step = replica * self.expert
        return fewest + -fewest % step, most - most % step

    def most_devices_on(self, cores: int) -> int:
        """Return how many CPU ranks the run may have on one machine with this many cores.

        A range of `devices` stops at the cores, but its minimum always runs. A stated number of replicas is kept.
        """
        fewest, most = self.device_range
        return most if self.devices is None else max(fewest, min(most, cores))

    def _check_the_devices(self, devices: int | tuple[int, int]) -> None:
        if "data" in self.model_fields_set:
            raise ValueError("has both devices and data; keep devices, from which the number of replicas follows")
        if self.device_range[0] > self.device_range[1]:
            sizes = {axis: getattr(self, axis) for axis in ("tensor", "context", "pipeline", "expert")}
            stated = " x ".join(f"{axis} {size}" for axis, size in sizes.items() if size > 1)
            raise ValueError(
                f"devices is {list(devices) if isinstance(devices, tuple) else devices}, but {stated} needs a multiple "
                f"of {math.prod(sizes.values())} devices; use parallel.devices={self.device_range[0]}, or remove a size"
            )

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        for key, value in (("devices", self.devices), ("data", self.data)):
            if isinstance(value, tuple) and value[0] > value[1]:
                raise ValueError(f"{key} is {list(value)} but means [min, max]; use {sorted(value)}")
        fewest, most = _as_a_range(self.data)
        if self.devices is not None:
            self._check_the_devices(self.devices)
        elif self.replicas[0] > self.replicas[1]:
            raise ValueError(
                f"expert is {self.expert}, so the replicas come in multiples of that, but data is "
                f"{most if fewest == most else [fewest, most]}; use parallel.data={self.replicas[0]}"
            )
        if self.pipeline > 1 and self.zero > 1:
            raise ValueError(
                f"pipeline {self.pipeline} cannot work with zero {self.zero}, which needs each backward pass to follow "
                "its forward pass; use parallel.zero=1"
            )
        return self


class Memory(Section):
    recompute: Literal["none", "selective", "full"] = "none"
    offload: bool = False
    offload_activations: bool = False

    @property
    def recomputation(self) -> str:
        """The recomputation in effect. Offloading keeps only a layer's input, so all the rest is computed again."""
        return "full" if self.offload_activations else self.recompute


class Moe(Section):
    balance: Literal["none", "sample", "global", "bias"] = "none"
    balance_weight: NonNegative | None = None
    accept_export_without_bias: bool | None = None

    @property
    def weight(self) -> float:
        return 1e-3 if self.balance_weight is None else self.balance_weight

    @model_validator(mode="after")
    def _no_idle_setting(self) -> Self:
        if self.balance == "none" and self.balance_weight:
            raise ValueError("has balance_weight, but balance is none; set moe.balance to sample, global or bias")
        return self


ONE_LENGTH = "needs exactly one of train.iterations, train.tokens and train.epochs"
ENDLESS = 1 << 62  # the iterations of a run that has no length


class Train(Section):
    iterations: Count | None = None
    tokens: Count | None = None
    epochs: Positive | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    validate_every: Count | ShareOfTheRun | Literal["epoch"] = 100
    patience: Count | None = None  # validations without a new best, after which the run ends
    validate_samples: Count | None = None
    hang_timeout: Positive | Literal["auto"] = "auto"
    skip_spikes: bool = False
    exact: bool = False
    exact_tensor: Count | None = None  # by default it is settled at the run's first start
    digest_every: Count = 100
    cross_check_budget: Annotated[NonNegative, Field(le=1)] = 0.01

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if [self.iterations, self.tokens, self.epochs].count(None) < 2:
            raise ValueError(ONE_LENGTH)
        return self

    @property
    def has_a_length(self) -> bool:
        return bool(self.iterations or self.tokens or self.epochs)

    def compiles_on(self, device: str) -> bool:
        return device == "cuda" and not self.exact if self.compile == "auto" else self.compile


class Checkpoint(Section):
    every: Natural | ShareOfTheRun | Literal["epoch"] = 500
    interval: NonNegative | Literal["auto"] = "auto"  # seconds; with 0, checkpoints go by iterations alone
    keep: Count = 3
    keep_every: Natural = 0
    keep_best: Annotated[Natural, Field(le=100)] | None = None
    best_by: Text | None = None
    snapshot_budget: Annotated[NonNegative, Field(le=1)] = 0.02
    storage_timeout: Positive = 1800.0

    @property
    def best_kept(self) -> int:
        """How many best checkpoints are kept. A run with a score keeps one by default, so that `RUN@best` finds it."""
        return 1 if self.keep_best is None else self.keep_best

    @field_validator("best_by")
    @classmethod
    def _with_its_figure(cls, name: str) -> str:
        return name if "." in name else f"{name}.accuracy"


class Profile(Section):
    iterations: tuple[Count, ...] = ()
    ranks: tuple[Natural, ...] = (0,)

    @field_validator("iterations", "ranks", mode="before")
    @classmethod
    def _one_number(cls, raw: Any) -> Any:
        return [raw] if isinstance(raw, int) else raw


class Track(Section):
    tensorboard: bool = True
    wandb: Text | None = None
    mlflow: Text | None = None


class RunSection(Section):
    dir: Text | None = None
    parent: Text | None = Field(default=None, alias="from")
    revision: Text | None = None  # of the checkpoint in `parent`
