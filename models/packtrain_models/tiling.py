"""The sizes that work is cut into. They decide speed and memory, so the estimates read them too. Imports no torch."""

# Tokens whose logits exist at once: enough rows to keep the matrix products at full speed.
LOGIT_ROWS = {"cpu": 1024, "cuda": 4096}
# On a CPU the logits come in blocks that stay in the cache while they are worked on, and that the allocator reuses.
LOGIT_COLUMNS = {"cpu": 2000, "cuda": 1 << 30}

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
