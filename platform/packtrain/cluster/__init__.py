"""Adapters to Ray. They observe the cluster and carry out orders, and decide nothing."""
