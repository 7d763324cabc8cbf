"""One rank: process groups, DeepSpeed, the step, evaluation. Nothing here imports Ray."""
