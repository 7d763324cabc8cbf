"""Ray's job service, and what a job brings with it."""
