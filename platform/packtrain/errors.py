"""The two ways in which a command fails, and the way to stop a run."""


class InputError(ValueError):
    """Bad input. The message says what was found, where, and what to do. Exit status 2."""


class RunError(RuntimeError):
    """The run failed. Exit status 1."""


class StorageAway(RunError):
    """The run's folder has not answered for longer than the recipe allows."""


class ClusterLost(RunError):
    """Ray's head no longer answers. A new driver may find it again, so `--restarts` starts one."""


class HeadDraining(RunError):
    """The driver's node is about to go. Only a driver on another node can continue the run."""


class CacheError(RunError):
    """The token cache was damaged or removed under a running job."""


class Divergence(RunError):
    """Iteration after iteration had gradients that were not finite. `last_good` is the last whose weights are sound."""

    def __init__(self, message: str, last_good: int = 0) -> None:
        super().__init__(message)
        self.last_good = last_good


class StopRun(Exception):
    """Raise it in a callback to stop the run after the iteration in hand, with a checkpoint."""
