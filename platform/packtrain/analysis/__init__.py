"""Explaining and predicting speed: compare, report, plan and doctor. Imports neither torch nor Ray."""
