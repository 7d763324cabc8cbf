"""Exact mode: sums that do not depend on their order, and the checks that replicas compute alike."""
