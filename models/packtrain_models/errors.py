"""How reading a model fails."""


class ModelError(ValueError):
    """A config or a weights folder that cannot be used as it is."""
