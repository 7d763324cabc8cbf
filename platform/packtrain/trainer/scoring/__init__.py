"""Running an objective's scorer on the ranks, and putting its results into the micro-batches."""
