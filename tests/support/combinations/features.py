"""Every feature that bears on the training step, with its values, and the rules for which values go together."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSIFIERS

from tests.support.combinations.families import FAMILIES
from tests.support.tiny_models import MODELS

ON_PAIRS = ("dpo", "smoothed dpo", "ipo", "simpo", "orpo", "orpo on answers", "reward", "own")
# The first value of each feature is the plainest, and a failing draw is shrunk towards it.
FEATURES = {
    "family": tuple(FAMILIES),
    "lora": (None, "all", "first projection", "last projection", "all and the vocabulary", "an adapter"),
    "lora_rank": (3, 1),
    "lora_dropout": (False, True),
    "rank_stabilized": (False, True),
    "modules_to_save": (None, "a projection", "norms", "output layer", "embeddings"),
    "freeze": (None, "first layers", "every third tensor", "all but the last layer"),
    "four_bits": (False, True),
    "added_tokens": (None, "in spare rows", "in new rows", "reset", "kept"),
    "optimizer": ("adamw", "muon", "own"),
    "groups": (False, True),
    "clip": (0.5, 0.0),
    "objective": ("lm", "z_loss", "distill", "distill and lm", "policy", "kto", *ON_PAIRS),
    "policy_loss": (None, "grpo", "dr_grpo", "gspo", "cispo"),
    "conversations": (False, True),  # in place of documents, so that samples have padding and untrained tokens
    "forest": (False, True),  # whether the records share prefixes, or for conversations, their answers share a history
    "trainer": (False, True),  # whether the rows come from a `packtrain.Trainer`'s steps, and not from a file
    "validation": (False, True),
    "balance": ("none", "sample", "global", "bias"),
    "tensor": (1, 2, 3),
    "pipeline": (1, 2, 3),
    "data": (1, 2, 3, 4),
    "expert": (1, 2, 3),
    "context": (1, 2, 3),
    "zero": (1, 0, 2, 3),
    "sequence": (False, True),
    "schedule": ("auto", "1f1b"),
    "recompute": ("none", "selective", "full"),
    "offload": (False, True),
    "offload_activations": (False, True),
    "exact": (False, True),
    "exact_tensor": (None, "twice the tensor size", 6),  # with 6, the leaves of one rank may lie in two subtrees
    "compile": (False, True),
    "global_size": (5, "least"),  # with the least that is allowed, some replicas have no rows
    "micro_size": (1, 2, 3, "auto"),
    "change": (None, "to one rank", "from one rank", "to ZeRO-3", "from two replicas"),  # of layout, midway
    # How the CPU ranks cut their work: as usual, as a GPU does, or as they would for far longer samples.
    "work": ("usual", "as on a GPU", "in tiles", "in tiles as on a GPU"),
    # The remaining features apply to the trace only.
    "gpu": ("H100", "A100", "B200", "V100"),
    "precision": ("auto", "fp16", "fp32"),
    "widths": ("smollm2-135m", "llama3.2-1b", "llama2-7b", "llama3.1-8b", "llama2-70b"),
    "length": (512, 2048, 8192, 40_000),  # of a rank's share of a sample
}
PLAINEST = {name: values[0] for name, values in FEATURES.items()}
AXES = ("tensor", "pipeline", "data", "context")
MOST_RANKS = 8


class Rule(NamedTuple):
    """Values that do not go together. `is_broken` takes the features that the rule is about, by name."""

    is_broken: Callable[..., bool]
    refusal: str | None = None  # what Packtrain's error must name; None if the values are only useless together

    @property
    def features(self):
        return tuple(inspect.signature(self.is_broken).parameters)


def _is_too_large(tensor, pipeline, data, context):
    """Any two axes may have any sizes, so that their pairs occur."""
    sizes = [size for size in (tensor, pipeline, data, context) if size > 1]
    return len(sizes) > 2 and tensor * pipeline * data * context > MOST_RANKS


def _saves_the_table_that_would_refuse_dropout(lora, lora_dropout, modules_to_save):
    """A table that trains in full gets no LoRA, which leaves nothing to refuse."""
    return lora_dropout and lora == "all and the vocabulary" and modules_to_save in ("output layer", "embeddings")


# The search for a draw gives values to the features in the order in which they first occur here.
RULES = (
    Rule(lambda exact, compile: exact and compile, "train.exact"),
    Rule(lambda exact, exact_tensor: bool(exact_tensor) and not exact),
    Rule(lambda family, tensor: tensor > 1 and not FAMILIES[family].is_native, "parallel.tensor"),
    Rule(lambda family, pipeline: pipeline > 1 and not FAMILIES[family].is_native, "parallel.pipeline"),
    Rule(lambda family, context: context > 1 and not FAMILIES[family].takes_context, "parallel.context"),
    Rule(lambda family, expert: expert > 1 and not FAMILIES[family].routed, "parallel.expert"),
    Rule(lambda family, balance: balance != "none" and not FAMILIES[family].routed, "moe.balance"),
    Rule(lambda family, balance: balance == "bias" and not FAMILIES[family].takes_a_bias, "moe.balance"),
    Rule(lambda family, added_tokens: added_tokens == "in new rows" and not FAMILIES[family].can_grow, "add_tokens"),
    Rule(lambda data, expert: data % expert > 0, "parallel.data"),
    Rule(lambda pipeline, zero: pipeline > 1 and zero > 1, "parallel.zero"),
    Rule(lambda family, exact_tensor: bool(exact_tensor) and not FAMILIES[family].is_native, "train.exact_tensor"),
    Rule(lambda offload, zero: offload and zero == 0, "memory.offload"),
    Rule(lambda four_bits, lora, freeze: four_bits and not lora and not freeze, "model.quantize"),
    Rule(lambda family, objective: objective == "reward" and MODELS[family]["model_type"] not in CLASSIFIERS, "reward"),
    Rule(lambda family, lora_dropout: lora_dropout and not FAMILIES[family].takes_dropout, "lora.dropout"),
    Rule(lambda lora, lora_dropout: lora_dropout and lora == "all and the vocabulary", "lora.dropout"),
    Rule(_is_too_large),
    Rule(lambda lora, lora_dropout: lora_dropout and not lora),
    Rule(lambda lora, rank_stabilized: rank_stabilized and lora in (None, "an adapter")),
    Rule(lambda lora, lora_rank: lora in (None, "an adapter") and lora_rank != PLAINEST["lora_rank"]),
    Rule(lambda lora, modules_to_save: lora in (None, "an adapter") and bool(modules_to_save)),
    Rule(lambda tensor, sequence: sequence and tensor == 1),
    Rule(lambda pipeline, schedule: schedule != "auto" and pipeline == 1),
    Rule(lambda objective, policy_loss: bool(policy_loss) and objective != "policy"),
    Rule(lambda objective, conversations: conversations and objective in (*ON_PAIRS, "policy", "kto")),
    Rule(_saves_the_table_that_would_refuse_dropout),
)

# The recipe keys that no draw varies, each with the reason that it cannot change what the step computes.
_BEFORE_THE_STEP = "decides only which tokens the step is given"
_AFTER_THE_STEP = "decides only what is done with the step's results"
_A_NUMBER = "is only a number in a formula that every draw computes"
_WHERE_FROM = "says only where the model, an adapter or code comes from"
NOT_DRAWN = {
    "seed": "decides only the initial values and the order of the samples",
    "defaults_version": "decides only the values of other keys, and how data is read",
    "model.vision": "is drawn by on_images.py, which has a reference of its own",
    **dict.fromkeys(("model.processor", "data.max_image_pixels"), _BEFORE_THE_STEP),
    "model.tokenizer": _BEFORE_THE_STEP,
    "model.tokenizer_revision": _BEFORE_THE_STEP,
    **dict.fromkeys(("model.revision", "model.code_path", "lora.revision"), _WHERE_FROM),
    **dict.fromkeys(("objective.revision", "optim.path"), _WHERE_FROM),
    "model.implementation": "chooses between the native families and Transformers' layers, which are both drawn",
    **dict.fromkeys(("rollouts", "sampler"), "decides only which rows a step is given, as the feature `trainer` does"),
    **{
        f"data.{key}": _BEFORE_THE_STEP
        for key in (
            *("overlong", "broken", "cache", "store", "disk_budget_gb", "skip", "selection_version"),
            *("keep_steps", "replay"),
        )
    },
    **{
        f"optim.{key}": _A_NUMBER
        for key in (
            *("lr", "schedule", "warmup", "first_step", "min_lr_ratio", "decay_share", "decay_start", "betas", "eps"),
            "weight_decay",
        )
    },
    **dict.fromkeys(("train.iterations", "train.tokens", "train.epochs"), "decides only how many steps there are"),
    **dict.fromkeys(("parallel.devices", "parallel.accelerators"), "only chooses among the layouts that are drawn"),
    "train.device": "is the CPU where a draw trains, and a GPU where it is traced",
    **{
        f"train.{key}": _AFTER_THE_STEP
        for key in ("patience", "hang_timeout", "skip_spikes", "digest_every", "cross_check_budget")
    },
    **dict.fromkeys(("evaluation", "checkpoint", "profile", "track", "run"), _AFTER_THE_STEP),
}
