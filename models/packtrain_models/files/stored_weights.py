"""Looking into a folder's tensors, for what would make the trained model another than the one that is meant."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open

from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.files.hf_folder import locate_tensors, spelling_of, stored_tensors

if TYPE_CHECKING:
    from torch import Tensor

_ROWS_AT_ONCE = 4096
_ALIKE = 0.99  # the cosine of two rows that were never told apart


def _rows(place: tuple[Path, str], start: int, stop: int) -> Tensor:
    with safe_open(place[0], "pt") as file:
        return file.get_slice(place[1])[start:stop].float()


def refuse_a_wrong_tie(config: ModelConfig, folder: Path) -> None:
    """Transformers unties tables that differ, and draws a missing one at random."""
    stored = stored_tensors(folder)
    embedding = config.embedding
    output = config.architecture.output
    names = list(filter(None, (spelling_of(name, stored) for name in (embedding, output))))
    if not config.tie_word_embeddings and len(names) < 2:
        raise ModelError(
            f"{folder} has only one of {embedding} and {output}, though its config does not tie them; set "
            "model.config.tie_word_embeddings=true, or to false to start both from that one"
        )
    if config.tie_word_embeddings and len(names) == 2:
        one, other = ((stored[name].path, name) for name in names)
        starts = range(0, max(stored[name].shape[0] for name in names), _ROWS_AT_ONCE)
        if not all(_rows(one, at, at + _ROWS_AT_ONCE).equal(_rows(other, at, at + _ROWS_AT_ONCE)) for at in starts):
            raise ModelError(
                f"the config in {folder} ties {output} to {embedding}, but the two are stored with different values; "
                "set model.config.tie_word_embeddings=false to load both as Transformers does, or to true to drop it"
            )


def unused_tensors(config: ModelConfig, folder: Path) -> list[str]:
    """The stored tensors that the model has no place for, other than a tied table's copy and RoPE's frequencies."""
    stored = stored_tensors(folder)
    used = {name for _, name in locate_tensors(config, folder).values()}
    used.add(spelling_of(config.architecture.output, stored) or "")
    return [name for name in stored if name not in used and not name.endswith("rotary_emb.inv_freq")]


def untrained_tokens(config: ModelConfig, folder: Path, tokens: Sequence[int], special: Collection[int]) -> list[int]:
    """The tokens that no input can favour, since their output row is zero or nearly another special token's."""
    place = locate_tensors(config, folder)[config.output]
    size = config.initial_shape(config.embedding)[0]
    rows = {token: _rows(place, token, token + 1)[0] for token in {*special, *tokens} if token < size}

    def has_a_twin(token: int) -> bool:
        own = rows[token]
        others = (row for other, row in rows.items() if other != token)
        return not own.any() or any(own @ row > _ALIKE * own.norm() * row.norm() for row in others)

    return [token for token in tokens if token in rows and has_a_twin(token)]
