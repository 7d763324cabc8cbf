"""Adapters to Ray, which observe the cluster and carry out the controller's actions, and the start of a run on it."""
