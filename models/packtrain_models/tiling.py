"""The sizes that work is cut into. They decide speed and memory, so the estimates read them too. Imports no torch."""

# Tokens whose logits exist at once: enough rows to keep the matrix products at full speed.
LOGIT_ROWS = {"cpu": 1024, "cuda": 4096}
# On a CPU the logits come in blocks that stay in the cache while they are worked on, and that the allocator reuses.
CPU_LOGIT_COLUMNS = 2000
# A GPU's fast kernels need each row of a matrix to begin on a multiple of 16 bytes, and are fastest on one of 128.
ALIGNED_COLUMNS = 8
_BEST_ALIGNED_COLUMNS = 64


def logit_blocks(size: int, device: str) -> list[slice]:
    """The parts of a rank's `size` tokens of the vocabulary whose logits are one matrix each.

    On a GPU the few tokens past the last aligned column are a block of their own, so that all others take the fast
    kernels, whatever the vocabulary and its split.
    """
    step = CPU_LOGIT_COLUMNS if device == "cpu" else size - size % _BEST_ALIGNED_COLUMNS or size
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


BAND = 96  # queries that CPU attention takes at once
LONGEST_BANDED = 1024  # the probabilities that it keeps grow with the square; past this torch's kernel is used

# The fewest tokens in a chunk that tensor parallelism sends while it multiplies the next. A CPU has nothing that
# could send meanwhile.
OVERLAP_ROWS = {"cpu": 1 << 60, "cuda": 2048}


def overlap_chunks(tokens: int, ranks: int, device: str) -> int:
    """Into how many equal chunks a tensor-parallel group cuts a micro-batch."""
    possible = (count for count in (4, 2) if tokens % (count * ranks) == 0 and tokens >= count * OVERLAP_ROWS[device])
    return next(possible, 1) if ranks > 1 else 1


# Weights whose gradients are reduced in one collective. Larger buckets use a link better, smaller ones start sooner.
BUCKET_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 26}
# Gradients that exact mode turns into whole numbers at a time: what a CPU has in its cache, and a GPU has room for.
EXACT_AT_ONCE = {"cpu": 1 << 16, "cuda": 1 << 24}
