"""The error that is raised when a model's config or files cannot be used."""


class ModelError(ValueError):
    """A config or a weights folder that cannot be used as it is."""
