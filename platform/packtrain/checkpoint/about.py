"""What a checkpoint says of its run. It is stored as it stands, under `about` in the manifest, whose version it shares.

These are typed dictionaries and not dataclasses because a checkpoint's digest covers exactly the stored keys.
"""

from __future__ import annotations

from typing import Any, NotRequired, TypedDict

# Begins the keys of `identity` that hold a hash of the user's own code. Before manifest version 6 there were none.
CODE_OF = "the code of "


class StoredHistory(TypedDict):
    """How the run came to this checkpoint."""

    recipe: dict[str, Any]  # with every change so far as a phase
    lengths: list[Any]  # pairs of a phase's first iteration and the length that its schedule was stretched over
    standing: list[Any]  # the place in the data, as the fields of `data.plan.Standing`
    anchor: list[Any] | None  # the same, at the latest change that could not become a phase


class About(TypedDict):
    config: dict[str, Any]  # the model's, as in its config.json
    token_ids: dict[str, int | None]  # of the tokens that begin and end a text
    precision: str
    identity: dict[str, Any]  # by recipe key, what decides the result and no phase can change
    reading_version: int  # of the rules by which records were read
    selection_version: NotRequired[int]  # the value of `data.selection_version`; absent before that could be 3
    changes: NotRequired[dict[str, Any]]  # fields of the ModelConfig for new tokens and LoRA
    history: NotRequired[StoredHistory]  # from version 3 on
    exact: NotRequired[dict[str, Any] | None]  # what an exact run's bits depend on
    is_interim: NotRequired[bool]  # true if only the clock or a lost driver called for it
    implementation: NotRequired[str]  # "transformers"; absent for a native family
    multimodal: NotRequired[dict[str, Any]]  # the source's config, if `config` is that of the text model within it


def selection_version_of(about: About) -> int:
    """Return the `data.selection_version` that the run's samples were made under, whichever release wrote this."""
    if "selection_version" in about:
        return about["selection_version"]
    if "data.selection_version" not in about["identity"]:
        return 1
    return about["history"]["recipe"]["data"].get("selection_version", 2)
