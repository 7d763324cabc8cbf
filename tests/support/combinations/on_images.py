"""The generator's draws for an image-text model, whose reference is Transformers' model on one record at a time."""

from tests.support.combinations import covering
from tests.support.combinations.cases import _ONE_RANK, _exactness, _unusual
from tests.support.combinations.families import FAMILIES
from tests.support.combinations.features import PLAINEST

_NATIVE = ("gemma3", "idefics3", "mistral3", "llava")
_OF_TRANSFORMERS = ("qwen3_vl", "gemma4", "qwen2_5_vl", "qwen3_5")
_WITHOUT_CONTEXT = ("gemma3", "gemma4", "qwen3_5")
_VISION = ("all", "frozen", "projector")


def image_draws():
    """Yield a model's type, a value of `model.vision`, a draw's `work`, and the recipe's keys for its layout."""
    for number, draw in enumerate(covering.draws()):
        names = _NATIVE if FAMILIES[draw["family"]].is_native else _OF_TRANSFORMERS
        names = [name for name in names if draw["context"] == 1 or name not in _WITHOUT_CONTEXT]
        settings = {
            "parallel": _unusual(draw | {"expert": PLAINEST["expert"]}, _ONE_RANK | {"schedule": "auto"}),
            "memory": _unusual(draw, {"recompute": "none", "offload": False, "offload_activations": False}),
            "batch": {"global_size": 5, "micro_size": draw["micro_size"]},
            # The tiny models have three heads, so they cannot have more leaves.
            **{f"train__{key}": value for key, value in _exactness(draw | {"exact_tensor": None}).items()},
        }
        if draw["pipeline"] < 3:  # the tiny models have two layers
            yield names[number % len(names)], _VISION[number % len(_VISION)], draw["work"], settings
