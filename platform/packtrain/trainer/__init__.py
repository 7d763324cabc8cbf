"""What a rank computes: the step, the pipeline, the objective and saving. Nothing here imports Ray."""
