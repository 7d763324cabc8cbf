"""`plan --trace`: the real engine as one rank of a full-size job, on tensors that have shapes and no values."""
