"""Checks of a folder's tensors for anything that would make the trained model differ from the one that is meant."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.files.hf_folder import locate_tensors, spelling_of, stored_tensors
from packtrain_models.stored.tensors import StoredTensor

_REMADE = re.compile(r"rotary_emb\.inv_freq$|\.(attn|attention)\.(masked_)?bias$")  # frequencies and causal masks
_ROWS_AT_ONCE = 4096
# The cosine of two rows that were never told apart. SmolLM2's <|im_end|> has 0.9999 with an unused token's row, and
# still 0.991 once the model has learnt to say it.
_ALIKE = 0.999


def refuse_a_wrong_tie(config: ModelConfig, folder: Path) -> None:
    """Raise `ModelError` if the stored embeddings and output layer contradict `tie_word_embeddings`.

    Transformers would untie tables that differ, and draw a missing one at random.
    """
    stored = config.architecture.in_memory(stored_tensors(folder))
    embedding = config.embedding
    output = config.architecture.output
    names = list(filter(None, (spelling_of(name, stored) for name in (embedding, output))))
    if not config.tie_word_embeddings and len(names) < 2:
        raise ModelError(
            f"{folder} has only one of {embedding} and {output}, though its config does not tie them; set "
            "model.config.tie_word_embeddings=true, or to false to start both from that one"
        )
    if config.tie_word_embeddings and len(names) == 2:
        one, other = (stored[name] for name in names)
        row_ranges = ((start, start + _ROWS_AT_ONCE) for start in range(0, one.shape[0], _ROWS_AT_ONCE))
        if one.shape != other.shape or not all(
            one.read(*rows).float().equal(other.read(*rows).float()) for rows in row_ranges
        ):
            raise ModelError(
                f"the config in {folder} ties {output} to {embedding}, but the two are stored with different values; "
                "set model.config.tie_word_embeddings=false to load both as Transformers does, or to true to drop it"
            )


def unused_tensors(config: ModelConfig, folder: Path) -> dict[str, StoredTensor]:
    """Return the stored tensors that the model has no place for.

    The second copy of a tied table does not count, nor do the buffers that the model computes for itself.
    """
    stored = stored_tensors(folder)
    in_memory = config.architecture.in_memory(stored)
    used = [*locate_tensors(config, folder).values()]
    if output := spelling_of(config.architecture.output, in_memory):
        used.append(in_memory[output])
    keys = {part.key for tensor in used for part in tensor.parts}
    return {
        unused.name: unused for unused in stored.values() if unused.key not in keys and not _REMADE.search(unused.key)
    }


def untrained_tokens(config: ModelConfig, folder: Path, tokens: Sequence[int], special: Collection[int]) -> list[int]:
    """Return those of `tokens` whose output row is zero or nearly another special token's.

    No input can make the model favour such a token.
    """
    table = locate_tensors(config, folder)[config.output]
    size = config.initial_shape(config.embedding)[0]
    rows = {token: table.read(token, token + 1)[0].float() for token in {*special, *tokens} if token < size}

    def has_a_twin(token: int) -> bool:
        token_row = rows[token]
        others = (row for other, row in rows.items() if other != token)
        return not token_row.any() or any(token_row @ row > _ALIKE * token_row.norm() * row.norm() for row in others)

    return [token for token in tokens if token in rows and has_a_twin(token)]
