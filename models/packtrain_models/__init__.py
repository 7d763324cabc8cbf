"""LLaMA in plain torch: parallel layers, kernels and Hugging Face weights. No Ray, no DeepSpeed."""
