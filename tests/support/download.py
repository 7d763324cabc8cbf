"""Fetch the models that the tests marked `hub` use, so that the tests themselves can run offline."""

from packtrain.model_files import model_config, weights_folder
from packtrain.recipe.sections import Model

for name in ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = Model(source=name)
    print(weights_folder(model, model_config(model)))
