"""A run that changes its layout as it goes."""


def through(bare, recipe, layouts):
    """Two iterations with each of these overrides, as one result."""
    records, checkpoint = [], None
    for number, overrides in enumerate(layouts, 1):
        result, run = bare.run(recipe.override(overrides | {"train.iterations": 2 * number}), checkpoint)
        records, checkpoint = records + result.records, result.checkpoints[2 * number]
    result.records = records
    return result, run
