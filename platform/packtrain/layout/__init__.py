"""Arithmetic on layouts: who holds what, how much memory that takes, and the rules behind `auto`."""
