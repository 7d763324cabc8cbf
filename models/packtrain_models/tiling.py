"""The sizes that work is cut into. They decide speed and memory, so the estimates read them too. Imports no torch."""

# Tokens whose logits exist at once: enough rows to keep the matrix products at full speed.
LOGIT_ROWS = {"cpu": 1024, "cuda": 4096}
# On a CPU the logits come in blocks that stay in the cache while they are worked on, and that the allocator reuses.
LOGIT_COLUMNS = {"cpu": 2000, "cuda": 1 << 30}

BAND = 96  # queries that CPU attention takes at once
LONGEST_BANDED = 1024  # the probabilities that it keeps grow with the square; past this torch's kernel is used
