"""Ray's job service, and what a job brings with it."""

JOB_RESTARTS = 10  # how often a submitted job starts a lost driver again, by default
