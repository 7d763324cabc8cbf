"""A run as its folder shows it, and the checks that come before any worker."""
