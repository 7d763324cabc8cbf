"""A recipe's ranks without Ray, a driver, a log or snapshots. Prints each iteration's record as JSON.

python -m benchmarks.bare RECIPE
"""

import json
import sys

from packtrain import Recipe
from packtrain.layout.choosing import Devices, LayoutChooser, Lessons, UsableNode
from packtrain.model.trained import trained_config
from packtrain.node.host import free_memory
from tests.support.bare import Bare


def with_a_layout(recipe, node):
    """Return the recipe with the layout that its run would choose on this machine, if it leaves that open."""
    if recipe.parallel.devices is None:
        return recipe
    devices = Devices.of_nodes("cpu", [UsableNode(node, recipe.parallel.most_devices_on(node["cores"]), free_memory())])
    chooser = LayoutChooser(recipe, trained_config(recipe))
    if choice := chooser.choose(devices, Lessons()):
        return choice.applied_to(recipe)
    sys.exit(chooser.why_none(devices, Lessons()))


if __name__ == "__main__":
    bare = Bare()
    recipe = with_a_layout(Recipe.load(sys.argv[1]), bare.node)
    bare.train(recipe, each=lambda record: print(json.dumps(record), flush=True))
