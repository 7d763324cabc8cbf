"""A draw written as a recipe. The checks run a case, a failure prints one, and a regression test stores one."""

from typing import NamedTuple

import yaml

from packtrain.layout.gpus import named_gpu
from packtrain_models.adapters import kind_of, projections, vocabulary_modules, weight_name
from tests.support.combinations.families import FAMILIES
from tests.support.combinations.features import ON_PAIRS
from tests.support.combinations.workspace import SEQ_LEN, WORDS
from tests.support.forests import REWRITES

ITERATIONS = 3
_ONE_RANK = {"tensor": 1, "pipeline": 1, "data": 1, "expert": 1, "context": 1, "zero": 1, "sequence": False}
_OTHER_LAYOUTS = {
    "to one rank": _ONE_RANK,
    "from one rank": _ONE_RANK,
    "to ZeRO-3": _ONE_RANK | {"data": 2, "zero": 3},
    "from two replicas": _ONE_RANK | {"data": 2, "zero": 2},
}
_DISTILL = {"kind": "distill", "teacher": "models/teacher"}
_OBJECTIVES = {
    "lm": {"kind": "lm"},
    "z_loss": {"kind": "lm", "z_loss": 0.01},
    "dpo": {"kind": "dpo", "beta": 0.3},
    "distill": _DISTILL | {"top_k": 5},
    "distill and lm": _DISTILL | {"top_k": 16, "temperature": 2.0, "lm_weight": 0.5, "z_loss": 0.01},
    "policy": {"kind": "policy", "beta": 0.2, "clip": [0.1, 0.28], "temperature": 0.7},
    "smoothed dpo": {"kind": "dpo", "beta": 0.3, "label_smoothing": 0.1},
    "ipo": {"kind": "dpo", "beta": 0.3, "loss": "ipo"},
    "simpo": {"kind": "simpo", "beta": 1.5, "gamma": 0.2},
    "orpo": {"kind": "orpo", "beta": 0.3},
    "orpo on answers": {"kind": "orpo", "beta": 0.3, "lm_loss_on": "answer"},
    "kto": {"kind": "kto", "beta": 0.3, "desirable_weight": 1.3, "undesirable_weight": 0.7},
    "reward": {"kind": "reward", "center": 0.05},
    "own": {"kind": "slic:SLiC", "beta": 0.5, "options": {"margin": 0.2}, "path": "recipes"},
}
_OPTIMIZERS = {
    "adamw": {"kind": "adamw"},
    "muon": {"kind": "muon"},
    "own": {"kind": "tests.support.own_optimizers:RowScaled", "options": {"decay": 0.8}},
}
# The tiny models have 263 rows for the 257 tokens of their tokenizer.
_ADDED_TOKENS = {
    None: {},
    "in spare rows": {"add_tokens": list(WORDS[:2])},
    "in new rows": {"add_tokens": list(WORDS)},
    "reset": {"reset_tokens": ["<|endoftext|>"]},
    "kept": {"trainable_token_ids": [256, ord("a")]},
}


class Case(NamedTuple):
    """A recipe, and the conditions of its check that no recipe key states."""

    recipe: dict  # it names files as `Workspace.resolved` reads them
    work: str = "usual"  # a value of the feature of that name
    steps: str | None = None  # the data whose records a Trainer gives as its steps
    gpu: str | None = None  # the card that the recipe is traced for; None if it is trained on the CPU

    def __str__(self):
        """Return the recipe in YAML. A second document has any conditions that are not the usual ones."""
        conditions = {
            key: getattr(self, key) for key, usual in self._field_defaults.items() if getattr(self, key) != usual
        }
        documents = [self.recipe, *filter(None, [conditions])]
        return yaml.safe_dump_all(documents, sort_keys=False, default_flow_style=None, width=120)

    @classmethod
    def read(cls, path):
        recipe, *conditions = yaml.safe_load_all(path.read_text())
        return cls(recipe, **(conditions[0] if conditions else {}))


def training_case(draw, workspace):
    """Write the draw for its family's tiny model, in fp32 on the CPU."""
    model = {"source": f"models/{draw['family']}", "tokenizer": "bytes"}
    recipe = _recipe(draw, model, workspace)
    by_objective = dict.fromkeys(ON_PAIRS, "pairs") | {"policy": "rollouts", "kto": "labelled"}
    data = by_objective.get(draw["objective"], "conversations" if draw["conversations"] else "documents")
    recipe["data"] = {"seq_len": SEQ_LEN * (1 + (data in ("pairs", "conversations", "labelled")))}
    if draw["forest"]:
        recipe["data"] |= {"chat_template": REWRITES} if data == "conversations" else {}
        data = f"forest-of-{data}"
    recipe["data"] |= {} if draw["trainer"] else {"sources": [f"{data}.jsonl"]}
    recipe["train"]["device"] = "cpu"
    if "teacher" in recipe["objective"] and draw["expert"] > 1:  # a Trainer's teacher must fit the student's layout
        recipe["objective"] = recipe["objective"] | {"teacher": "models/sparse-teacher"}
    if draw["validation"]:
        recipe["data"]["validation"] = [f"{data}.jsonl"] if draw["trainer"] else 0.2
        recipe["train"] |= {"validate_every": 1, "validate_samples": 3}
    if draw["change"]:
        layouts = [recipe["parallel"], _OTHER_LAYOUTS[draw["change"]]]
        recipe["parallel"], later = layouts[::-1] if draw["change"].startswith("from") else layouts
        recipe["phases"] = [{"start": ITERATIONS, "set": {"parallel": _ONE_RANK | later}}]
    return Case(_without_empty_sections(recipe), draw["work"], data if draw["trainer"] else None)


def traced_case(draw, workspace):
    """Write the draw for a model of real widths and few layers, on its GPU. Returns None if it cannot be traced."""
    family = FAMILIES[draw["family"]]
    if not family.traceable:
        return None
    model = {"config": family.wide}
    if family.is_native:
        model = {"preset": draw["widths"], "config": family.wide | {"num_hidden_layers": 3}}
    # A Trainer's step is traced as a recipe's is, and the stored adapters fit only the tiny models.
    draw = draw | {"trainer": False, "lora": "all" if draw["lora"] == "an adapter" else draw["lora"]}
    recipe = _recipe(draw, model, workspace)
    is_old = named_gpu(draw["gpu"]).capability < 8
    precision = draw["precision"] if draw["precision"] != "auto" else "fp16" if is_old else "bf16"
    # Without flash attention a trace's time grows with the square of the length, and for a recurrent layer with it.
    longest = 1024 if not family.takes_context else 2048 if is_old or precision == "fp32" else draw["length"]
    recipe["data"] = {"sources": ["documents.jsonl"], "seq_len": draw["context"] * min(draw["length"], longest)}
    recipe["train"]["precision"] = precision
    if draw["micro_size"] == "auto":
        recipe["batch"]["micro_size"] = 4
    return Case(_without_empty_sections(recipe), gpu=draw["gpu"])


def _recipe(draw, model, workspace):
    """Return the sections that are the same for training and for tracing."""
    model = model | ({"code": code} if (code := FAMILIES[draw["family"]].code) else {})
    base = workspace.table(model=model)
    lora = _lora(draw, base)
    lora = lora and lora | _unusual(draw, {"rank_stabilized": False})
    trained = _trained(workspace.table(model=model, lora=lora) if lora else base)
    if draw["objective"] == "reward":  # it freezes the output layer
        trained = {name: spec for name, spec in trained.items() if not name.startswith(vocabulary_modules(base)[1])}
    frozen = _frozen(draw["freeze"], base, trained)
    # An epsilon near the smallest gradients would let AdamW turn their rounding errors into whole steps.
    optim = _OPTIMIZERS[draw["optimizer"]] | {"lr": 3e-3, "schedule": "constant", "warmup": 0, "eps": 1e-4}
    optim |= {"clip": draw["clip"]} | _groups(draw["groups"], [name for name in trained if name not in frozen])
    return {
        "model": model
        | _ADDED_TOKENS[draw["added_tokens"]]
        | ({"freeze": frozen} if frozen else {})
        | ({"quantize": "nf4"} if draw["four_bits"] else {}),
        "lora": lora | {"dropout": 0.3} if draw["lora_dropout"] else lora,
        "objective": _OBJECTIVES[draw["objective"]] | _policy_loss(draw["policy_loss"]),
        "moe": _balance(draw["balance"]),
        "batch": {"global_size": _global_size(draw), "micro_size": draw["micro_size"]},
        "parallel": _unusual(draw, _ONE_RANK | {"schedule": "auto"}),
        "memory": _unusual(draw, {"recompute": "none", "offload": False, "offload_activations": False}),
        "optim": optim,
        "train": {"iterations": ITERATIONS, "compile": draw["compile"], **_exactness(draw)},
    }


def _policy_loss(loss):
    return ({"loss": loss} if loss else {}) | ({"max_tokens": 7} if loss == "dr_grpo" else {})


def _exactness(draw):
    leaves = 2 * draw["tensor"] if draw["exact_tensor"] == "twice the tensor size" else draw["exact_tensor"]
    return _unusual(draw | {"exact_tensor": leaves}, {"exact": False, "exact_tensor": None})


def _balance(kind):
    accepted = {"accept_export_without_bias": True} if kind == "bias" else {}
    return {} if kind == "none" else {"balance": kind, "balance_weight": 0.03, **accepted}


def _global_size(draw):
    if draw["global_size"] != "least":
        return draw["global_size"]
    other = _OTHER_LAYOUTS.get(draw["change"], _ONE_RANK)
    # A file's last sample may train one token that attends only to itself. Its query and key then have no gradient but
    # a rounding error, which Muon would scale up to a step, so Muon gets a second sample.
    least = 2 if draw["optimizer"] == "muon" else 1
    return 1 if draw["trainer"] else max(draw["data"] - draw["expert"] + 1, other["data"], least)


def _unusual(draw, defaults):
    return {key: draw[key] for key, default in defaults.items() if draw[key] != default}


def _without_empty_sections(recipe):
    return {name: section for name, section in recipe.items() if section}


def _trained(config):
    return {name: spec for name, spec in config.parameters.items() if spec.trains}


def _lora(draw, base):
    if not draw["lora"]:
        return None
    if draw["lora"] == "an adapter":
        return {"source": f"adapters/{draw['family']}"}
    modules = projections(base)
    embeddings, output = map(kind_of, vocabulary_modules(base))
    targets = {
        "all": ["all"],
        "first projection": [kind_of(modules[0])],
        "last projection": [kind_of(modules[-1])],
        "all and the vocabulary": ["all", embeddings, output],
    }[draw["lora"]]
    # Of the projections in the last layer, the last one that leaves LoRA another target.
    spare = [each for each in modules if weight_name(base, each) != each and kind_of(each) not in targets]
    vectors = [name for name, spec in _trained(base).items() if len(spec.shape) == 1 and name.endswith(".weight")]
    to_save = {
        None: [],
        "a projection": [kind_of(spare[-1])] if spare else [],
        "norms": sorted({kind_of(name.removesuffix(".weight")) for name in (vectors[0], vectors[-1])}),
        "output layer": [output],
        "embeddings": [embeddings],
    }[draw["modules_to_save"]]
    lora = {"rank": draw["lora_rank"], "alpha": 2.5 * draw["lora_rank"], "targets": targets}
    return lora | ({"modules_to_save": to_save} if to_save else {})


def _frozen(choice, base, trained):
    """Return the globs for `model.freeze`. They leave something to train, even if LoRA is on one layer only."""
    names = list(trained)
    last = base.num_hidden_layers - 1
    # Four bits need a frozen matrix in a layer, and every third tensor of a Phi-3 layer can be a norm.
    matrices = {name for name, spec in trained.items() if len(spec.shape) > 1 and isinstance(spec.layer, int)}
    frozen = {
        None: [],
        "first layers": [name for name in names if trained[name].layer in ("input", 0)],
        "every third tensor": names[1::3] if matrices.intersection(names[1::3]) else names[2::3],
        "all but the last layer": [name for name in names if trained[name].layer != last],
    }[choice]
    return frozen if len(frozen) < len(names) else frozen[:-2]


def _groups(is_drawn, names):
    if not is_drawn:
        return {}
    groups = [{"match": names[:1], "lr_scale": 0.1, "weight_decay": 0}]
    return {"groups": groups + [{"match": names[1::4], "lr_scale": 2, "weight_decay": 0.5}] * (len(names) > 1)}
