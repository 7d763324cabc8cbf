"""Adapters to Ray. They observe the cluster and carry out the controller's actions, and decide nothing."""
