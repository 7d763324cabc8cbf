"""The recipe's `model`, `lora` and `moe` sections."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from packtrain.recipe.sections import (
    Count,
    FreeForm,
    Natural,
    NonNegative,
    Positive,
    Section,
    Share,
    Text,
)
from packtrain_models.errors import ModelError
from packtrain_models.quantizations import quantization_named


def _known_quantization(name: str) -> str:
    try:
        return quantization_named(name).name
    except ModelError as error:
        raise ValueError(str(error)) from None


class Model(Section):
    """The model that the run starts from, and which of its weights train."""

    source: Text | None = None
    """A Hugging Face folder, a hub id or a [run's checkpoint](steering.md#any-checkpoint). Packtrain reads its config,
    its safetensors weights and its tokenizer. It decides the result."""
    preset: Text | None = None
    """A [named shape](models.md#presets) with random weights, which you give instead of a source. It decides the
    result."""
    config: FreeForm = Field(default_factory=dict)
    """Changes to the model's config, under Transformers' names. Without a source or a preset, this is the whole config.
    For a multimodal source, these are the text model's keys. It decides the result."""
    tokenizer: Text | None = None
    """A folder, a hub id, or `bytes`, which has the ids 0 to 255 and ends a text with 256. The default is the source's
    tokenizer, or `bytes` without a source. It decides the result."""
    revision: Text | None = None
    """A hub model's branch, tag or commit, which is `main` by default. The run's `recipe.yaml` records the commit, or a
    checkpoint's digest, and a continuation keeps to it."""
    tokenizer_revision: Text | None = None
    """The branch, tag or commit of a tokenizer from the hub. It is recorded as `model.revision` is."""
    add_tokens: tuple[Text, ...] = ()
    """New special tokens. The embeddings grow if they have no spare rows, and each new row starts as the mean of the
    old ones. It decides the result."""
    reset_tokens: tuple[Text, ...] = ()
    """Tokens that the tokenizer already has, but whose rows are to start and train as new ones do. It decides the
    result."""
    trainable_token_ids: tuple[Natural, ...] | None = None
    """Tokens whose rows train from their present values, although the embeddings and the output layer are frozen. The
    default is the end tokens that the base model [never learnt](post-training.md#lora). It decides the result."""
    freeze: tuple[Text, ...] = ()
    """Globs over the names of [tensors that do not train](post-training.md#frozen-weights). It decides the result."""
    quantize: Annotated[str, AfterValidator(_known_quantization)] | None = None
    """With `nf4`, the layers' frozen matrices are kept [in four bits](post-training.md#four-bit-weights). It decides
    the result."""
    implementation: Literal["auto", "native", "transformers"] = "auto"
    """`native` takes [Packtrain's own layers](models.md#native-families), and `transformers` takes [those of
    Transformers](models.md#transformers-models). `auto` is `native` wherever Packtrain has the family. It decides the
    result."""
    vision: Literal["frozen", "projector", "all", "none"] | None = None
    """[What trains](training-on-images.md#what-trains) beside the text model. With `none`, no vision tower is loaded.
    The default is `frozen` if the data has images. It decides the result."""
    processor: FreeForm | None = None
    """Changes to the settings of the model's image processor. It decides the result."""
    code: Text | None = None
    """A module that registers [a model of your own](guides/your-own-model.md) with Transformers. It decides the
    result."""
    code_path: Text | None = None
    """The folder that holds the module which `model.code` names."""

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
    """Any `lora` section, even `{}`, turns [LoRA](post-training.md#lora) on.

    With `lora.source`, a key that is not stated comes from that adapter.
    """

    rank: Annotated[Count, Field(le=4096)] | None = None
    """The adapter's rank, which is 16 by default. It decides the result."""
    alpha: Positive | None = None
    """The update is scaled by `alpha` divided by the rank. The default is twice the rank. It decides the result."""
    targets: tuple[Text, ...] = ()
    """The endings of the names of the modules that get an adapter, or a regular expression for a whole name. The
    default is every linear layer of every block. It decides the result."""
    modules_to_save: tuple[Text, ...] = ()
    """Modules that train in full beside the adapter. It decides the result."""
    source: Text | None = None
    """A PEFT adapter [to continue from](post-training.md#continuing-from-an-adapter). It decides the result."""
    revision: Text | None = None
    """Packtrain writes this. It is the [digest](steering.md#any-checkpoint) of the checkpoint that `lora.source`
    names."""
    dropout: Share | None = None
    """The share of each adapter's input that is [dropped](post-training.md#dropout), which is 0 by default. It decides
    the result."""
    rank_stabilized: bool | None = None
    """Whether `alpha` is divided by the square root of the rank, as with PEFT's `use_rslora`. The default is false. It
    decides the result."""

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


class Moe(Section):
    """The settings of a mixture of experts."""

    balance: Literal["none", "sample", "global", "bias"] = "none"
    """How the [experts' load is balanced](experts.md#balancing). It decides the result."""
    balance_weight: NonNegative | None = None
    """The weight of the balancing loss, or the step of the bias. The default is 0.001. It decides the result."""
    accept_export_without_bias: bool | None = None
    """If it is true, `moe.balance: bias` is allowed in a family whose export [cannot store the
    bias](experts.md#balancing)."""

    @property
    def weight(self) -> float:
        return 1e-3 if self.balance_weight is None else self.balance_weight

    @model_validator(mode="after")
    def _no_idle_setting(self) -> Self:
        if self.balance == "none" and self.balance_weight:
            raise ValueError("has balance_weight, but balance is none; set moe.balance to sample, global or bias")
        return self
