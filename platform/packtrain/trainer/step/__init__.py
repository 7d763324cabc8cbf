"""The training step: a rank's micro-batches, their way through the pipeline, and the iteration's counters."""
