"""A rank's shard of the model, its gradients and its weight updates, at every ZeRO stage."""
