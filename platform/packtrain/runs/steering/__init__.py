"""Joining what a command asks for to what its run has already trained, as one recipe that replays the whole run."""
