"""A seeded cluster in which no process runs and no real time passes, with the real controller in charge of it."""
