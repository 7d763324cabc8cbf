"""The sizes that each kind of device cuts its work into. The layers and the estimates both read them. No torch."""

from __future__ import annotations

import abc
from typing import NamedTuple

from packtrain_models.devices.fast_paths import PLAIN, FastPaths, offered_by_a_gpu


class AttentionKernel(NamedTuple):
    """Describes the properties of a device's attention kernel that affect its memory."""

    takes_packed_documents: bool  # otherwise each length is a call of its own, and a window needs a mask
    repeats_kv_heads: bool
    kept_for_each_head: float  # bytes for each token, beside the kernel's inputs and its output


class Device(abc.ABC):
    """Holds the block sizes and thresholds that suit one kind of device."""

    name: str
    logit_rows: int  # tokens whose logits exist at once: enough rows to keep the matrix products at full speed
    logit_columns: int  # the width of a block of logits that is worked on in several passes
    overlap_rows: int  # the fewest tokens in a chunk that tensor parallelism sends while it multiplies the next
    # Weights whose gradients are reduced in one collective. Larger buckets use a link better; smaller start sooner.
    bucket_elements: int
    exact_at_once: int  # gradients that exact mode turns into whole numbers at a time
    matrix_alignment: int  # the bytes of alignment beyond which a matrix's address cannot change a product's kernel
    useful_tokens: int  # past this many, a larger micro-batch is no faster
    useful_tokens_when_sending: int  # the same where each micro-batch's gradients cost much to send
    runtime_bytes: int  # what a rank takes beside its tensors
    # The longest document whose sliding window is a mask, which grows with the square. Longer ones go in bands.
    longest_masked: int
    longest_untiled: int  # the most tokens of a sample that a rank computes without tiles
    shortest_share: int  # the fewest tokens of a sample on each rank for which context parallelism is worth planning
    tile_tokens: int  # the tokens that a rank has in one tile
    # The most tokens in a tile over all ranks of a context-parallel group. Each may need all of a tile's keys at once.
    largest_tile: int
    keys_at_once: int  # how many keys of earlier tiles attention takes at once, unless one tile has more
    groups_experts: bool  # whether all of a rank's experts are one product; otherwise it takes one at a time
    # Expert parallelism cuts a micro-batch into this many chunks, and sends one while it computes another.
    expert_chunks: int
    has_own_memory: bool  # whether its memory is separate from the host's, so that offloading frees some

    @abc.abstractmethod
    def logit_blocks(self, size: int) -> list[slice]:
        """Cut a rank's `size` entries of the vocabulary into the blocks whose logits are one matrix each."""

    @abc.abstractmethod
    def unfused_logit_bytes(self, width: int) -> int:
        """Return the bytes for each logit in a softmax that is not compiled, and so works in fp32."""

    @abc.abstractmethod
    def attention_kernel(self, head_dim: int, width: int, seq_len: int, capability: int | None) -> AttentionKernel:
        """Describe the attention kernel that the device uses for these sizes."""

    @abc.abstractmethod
    def fast_paths(self, capability: int | None, precision: str) -> FastPaths:
        """Return the fast paths that the device offers. The estimates assume that all pass their trials."""

    def narrow_logit_blocks(self, size: int) -> list[slice]:
        """Cut a rank's `size` entries of the vocabulary into blocks of `logit_columns`."""
        return _blocks(size, self.logit_columns)

    def is_too_long_for_a_mask(self, length: int, window: int | None) -> bool:
        """Return whether a document's sliding window must be computed in bands, and not with a mask."""
        return window is not None and length > max(window, self.longest_masked)

    def tiles(self, seq_len: int, context: int) -> int:
        """Return the number of tiles in each sample. It applies only where whole layers are recomputed."""
        if seq_len <= context * self.longest_untiled and (seq_len <= self.largest_tile or context == 1):
            return 1
        return -(-seq_len // min(context * self.tile_tokens, self.largest_tile))

    def overlap_chunks(self, tokens: int, ranks: int) -> int:
        """Return the number of equal chunks into which a tensor-parallel group cuts a micro-batch."""
        possible = (count for count in (4, 2) if tokens % (count * ranks) == 0 and tokens >= count * self.overlap_rows)
        return next(possible, 1) if ranks > 1 else 1


def _blocks(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


class Cpu(Device):
    name = "cpu"
    logit_rows = 1024
    overlap_rows = 1 << 60  # a CPU has nothing that could send meanwhile
    bucket_elements = 1 << 22
    exact_at_once = 1 << 16  # what its cache holds
    matrix_alignment = 64
    useful_tokens = 1024
    useful_tokens_when_sending = 4096
    runtime_bytes = 440 << 20  # Python and its libraries
    longest_masked = 1024
    longest_untiled = 4096
    shortest_share = 2048
    tile_tokens = 2048
    largest_tile = 1 << 16
    keys_at_once = 1 << 14
    groups_experts = False  # one expert's rows stay in the cache from its first product to its last
    expert_chunks = 1
    has_own_memory = False
    logit_columns = 2000  # a block of logits stays in the cache while it is worked on, and the allocator reuses it
    band = 96  # queries that its attention takes at once
    longest_banded = 1024  # the probabilities that it keeps grow with the square; past this, torch's kernel is used

    def logit_blocks(self, size: int) -> list[slice]:
        return _blocks(size, self.logit_columns)

    def unfused_logit_bytes(self, width: int) -> int:
        return 4

    def attention_kernel(self, head_dim: int, width: int, seq_len: int, capability: int | None) -> AttentionKernel:
        is_banded = width == 4 and seq_len <= self.longest_banded
        probabilities = width * (seq_len + self.band) / 2 * is_banded
        return AttentionKernel(
            takes_packed_documents=False, repeats_kv_heads=False, kept_for_each_head=4 + probabilities
        )

    def fast_paths(self, capability: int | None, precision: str) -> FastPaths:
        return PLAIN


class Cuda(Device):
    name = "cuda"
    logit_rows = 4096
    logit_columns = 4096
    overlap_rows = 2048
    bucket_elements = 1 << 26
    exact_at_once = 1 << 24
    matrix_alignment = 256
    useful_tokens = useful_tokens_when_sending = 16384
    runtime_bytes = 2 << 30  # CUDA's context and NCCL's buffers
    longest_masked = 8192
    longest_untiled = 32768
    shortest_share = 8192
    tile_tokens = 16384
    largest_tile = 1 << 19
    keys_at_once = 1 << 17
    groups_experts = True
    expert_chunks = 2
    has_own_memory = True
    plain_queries = 1024  # the sides of a rectangle of scores, in attention that flash attention does not take
    plain_keys = 2048
    widest_cudnn_head = 128
    _BEST_ALIGNED_COLUMNS = 64  # the products are fastest on rows that begin on a multiple of 128 bytes

    def logit_blocks(self, size: int) -> list[slice]:
        """Cut the vocabulary at its last aligned column.

        The few entries past that column are a block of their own, so that all others take the fast kernels, whatever
        the vocabulary and its split.
        """
        return _blocks(size, size - size % self._BEST_ALIGNED_COLUMNS or size)

    def unfused_logit_bytes(self, width: int) -> int:
        return 4 if width == 4 else 4 + width

    def attention_kernel(self, head_dim: int, width: int, seq_len: int, capability: int | None) -> AttentionKernel:
        has_flash = width < 4 and (capability or 8) >= 8 and self.flash_takes(head_dim)
        return AttentionKernel(takes_packed_documents=has_flash, repeats_kv_heads=not has_flash, kept_for_each_head=4)

    def fast_paths(self, capability: int | None, precision: str) -> FastPaths:
        return offered_by_a_gpu(capability or 8, precision)

    def flash_takes(self, head_dim: int) -> bool:
        """Return whether flash attention supports heads of this size."""
        return head_dim % 8 == 0 and head_dim <= 256


CPU = Cpu()
CUDA = Cuda()
DEVICES: dict[str, Device] = {"cpu": CPU, "cuda": CUDA}
