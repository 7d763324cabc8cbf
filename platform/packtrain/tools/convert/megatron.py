"""A launch script of Megatron-LM or Megatron-LLaMA."""

from __future__ import annotations

import math
import re
from typing import Any

from packtrain.errors import InputError
from packtrain.tools.convert import megatron_experts
from packtrain.tools.convert.conversion import Conversion, ForeignSetting, Note, Table
from packtrain.tools.convert.shell import UNKNOWN, Script

_UNTYING = "--untie-embeddings-and-output-weights", "--causal-lm"  # the second is Megatron-LLaMA's
TABLE = Table(
    same={
        "--tensor-model-parallel-size": "parallel.tensor",
        "--pipeline-model-parallel-size": "parallel.pipeline",
        "--context-parallel-size": "parallel.context",
        "--expert-model-parallel-size": "parallel.expert",
        "--global-batch-size": "batch.global_size",
        "--micro-batch-size": "batch.micro_size",
        "--seq-length": "data.seq_len",
        "--num-layers": "model.config.num_hidden_layers",
        "--hidden-size": "model.config.hidden_size",
        "--ffn-hidden-size": "model.config.intermediate_size",
        "--num-attention-heads": "model.config.num_attention_heads",
        "--num-query-groups": "model.config.num_key_value_heads",
        "--kv-channels": "model.config.head_dim",
        "--vocab-size": "model.config.vocab_size",
        "--max-position-embeddings": "model.config.max_position_embeddings",
        "--rotary-base": "model.config.rope_theta",
        "--layernorm-epsilon": "model.config.rms_norm_eps",
        "--norm-epsilon": "model.config.rms_norm_eps",
        "--init-method-std": "model.config.initializer_range",
        "--tokenizer-name-or-path": "model.tokenizer",
        "--tokenizer-model": "model.tokenizer",
        "--train-iters": "train.iterations",
        "--eval-interval": "train.validate_every",
        "--lr": "optim.lr",
        "--lr-warmup-iters": "optim.warmup",
        "--adam-eps": "optim.eps",
        "--weight-decay": "optim.weight_decay",
        "--clip-grad": "optim.clip",
        "--save": "run.dir",
        "--save-interval": "checkpoint.every",
        "--seed": "seed",
        "--wandb-project": "track.wandb",
    },
    worked_out={
        **dict.fromkeys(("--nproc-per-node", "--nnodes"), "parallel.data"),
        "--sequence-parallel": "parallel.sequence",
        **dict.fromkeys(("--use-distributed-optimizer", "--overlapped-distributed-optimizer"), "parallel.zero"),
        **dict.fromkeys(("--recompute-granularity", "--recompute-activations"), "memory.recompute"),
        **dict.fromkeys(_UNTYING, "model.config.tie_word_embeddings"),
        **dict.fromkeys(("--load", "--finetune"), "model.source"),
        "--data-path": "data.sources",
        "--split": "data.validation",
        "--train-samples": "train.iterations",
        "--eval-iters": "train.validate_samples",
        "--lr-decay-style": "optim.schedule",
        **dict.fromkeys(("--lr-warmup-fraction", "--lr-warmup-samples"), "optim.warmup"),
        **dict.fromkeys(("--lr-decay-iters", "--lr-decay-samples"), "phases"),
        "--min-lr": "optim.min_lr_ratio",
        **dict.fromkeys(("--adam-beta1", "--adam-beta2"), "optim.betas"),
        **dict.fromkeys(("--bf16", "--fp16"), "train.precision"),
        "--optimizer": "optim.kind",
        "--decoupled-lr": "optim.groups",
        "--tensorboard-dir": "track.tensorboard",
        **megatron_experts.WORKED_OUT,
    },
    no_effect="""
        --swiglu --RMSNorm --normalization --disable-bias-linear --use-rotary-position-embeddings
        --no-position-embedding --position-embedding-type --group-query-attention --reset-position-ids
        --reset-attention-mask --use-flash-attn --*-fusion --log-* --tensorboard-* --timing-* --job-name --wandb-*
        --master-* --node-rank --rdzv-* --distributed-* --overlap-* --reduce-bucket-size --data-impl --dataloader-type
        --num-workers --data-cache-path --tokenizer-type --make-vocab-size-divisible-by --no-load-* --ckpt-format
        --override-opt-param-scheduler --recompute-method --recompute-num-layers --use-mcore-models --transformer-impl
        --num-layers-per-virtual-pipeline-stage --attention-softmax-in-fp32 --accumulate-allreduce-grads-in-fp32
        --moe-grouped-gemm --moe-token-dispatcher-type --moe-router-dtype --moe-shared-expert-overlap
        --moe-enable-deepep --moe-per-layer-logging
    """.split(),  # noqa: SIM905
)
_DEFAULTS = {"seed": 1234, "optim.weight_decay": 0.01, "model.config.rms_norm_eps": 1e-5}


def convert_script(text: str, file: str, devices: int | None) -> Conversion:
    script = Script(file).read(text.replace("\r\n", "\n"))
    launches = [words for words in script.commands if "--seq-length" in map(_flag, words) and words[0] != "echo"]
    if not launches:
        raise InputError(f"{file} has no command with --seq-length; give a Megatron launch script, JSON or YAML")
    unset = re.compile(rf"{UNKNOWN}\$\w*(ARGS|OPT)\w*{UNKNOWN}", re.I)
    more_flags = dict.fromkeys(filter(unset.fullmatch, launches[-1]))
    it = Conversion(
        file, _flags([word for word in launches[-1] if word not in more_flags], text), TABLE, dict(_DEFAULTS)
    )
    for name, line in script.conditional.items():
        found = f"it is set in a branch or a loop; its last value, {script.variables[name][:60].strip()!r}, was taken"
        it.notes.append(Note("to do", f"${name}", f"{file}, line {line}", found))
    for line in dict.fromkeys(script.invalid_lines):
        found = "this could not be read as Bash, so what it sets may have been passed over"
        it.notes.append(Note("to do", "the script", f"{file}, line {line}", found))
    for word in more_flags:
        it.note("to do", word.strip(UNKNOWN), "the script does not set it, and it may hold more flags")
    for name, setting in list(it.settings.items()):
        if lacking := re.findall(f"{UNKNOWN}(.*?){UNKNOWN}", str(setting.value)):
            it.note("to do", name, f"it needs {', '.join(lacking)}, which cannot be told without running the script")
            del it.settings[name]
    it.take_the_same()
    for part in (_model, megatron_experts.convert_experts, _data, _schedule, _optimizer):
        part(it)
    _layout(it, devices)
    return it


def _flag(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")


def _flags(words: list[str], text: str) -> dict[str, ForeignSetting]:
    program = next((at for at, word in enumerate(words) if word.endswith(".py")), -1)
    values: dict[str, list[str]] = {}
    current = list[str]()
    for at, word in enumerate(words):
        if word.startswith("--") and (at > program or _flag(word) in ("--nproc-per-node", "--nnodes")):
            current = values[_flag(word)] = word.split("=", 1)[1:]
        elif at == program or word.startswith("--") or re.match(r"\d?>", word):
            current = []
        else:
            current.append(word)
    lines = [line.replace("_", "-").partition("#")[0] for line in text.splitlines()]

    def line_of(flag: str) -> int:
        return next(
            (number for number, line in enumerate(lines, 1) if re.search(rf"{re.escape(flag)}(?![\w-])", line)), 1
        )

    return {flag: ForeignSetting(" ".join(each) or True, line_of(flag)) for flag, each in values.items()}


def _model(it: Conversion) -> None:
    it.keys["model.config.model_type"] = "llama"
    it.keys["model.config.tie_word_embeddings"] = not any(flag in it for flag in _UNTYING)
    hidden = it.number("--hidden-size", 0)
    it.keys.setdefault(
        "model.config.intermediate_size", int(8 * hidden / 3 / 64) * 64 if "--swiglu" in it else 4 * hidden
    )
    if "--num-query-groups" in it and "--group-query-attention" not in it:
        del it.keys["model.config.num_key_value_heads"]
        it.note("no effect", "--num-query-groups", "Megatron ignores it without --group-query-attention")
    if "--vocab-size" not in it:
        it.keys["model.config.vocab_size"] = 32000
        it.note("to do", "--vocab-size", "set model.config.vocab_size to the tokenizer's; 32000 is a guess")
    llama = {
        "--swiglu": "--swiglu" in it,
        "--disable-bias-linear": "--disable-bias-linear" in it,
        "--normalization": "--RMSNorm" in it or it.get("--normalization") == "RMSNorm",
        "--position-embedding-type": "--use-rotary-position-embeddings" in it
        or it.get("--position-embedding-type") == "rope",
    }
    for flag in (flag for flag, is_so in llama.items() if not is_so):
        it.unconverted(flag, "the script's model differs from LLaMA in this, and the recipe's is a LLaMA")
    for flag in ("--attention-dropout", "--hidden-dropout"):
        rate = it.number(flag, 0.1)
        it.note("unsupported" if rate else "no effect", flag, f"it is {rate}, and Packtrain has no dropout")
    if "--reset-attention-mask" not in it:
        it.unsupported(
            "--reset-attention-mask", "the script lets attention cross documents, which Packtrain never does"
        )
    if "--load" in it and ("--finetune" in it or it.get("--load") != it.get("--save")):
        it.unconverted("--load", "convert that checkpoint to a Hugging Face folder, and name it in model.source")
    elif "--load" in it:
        it.note("no effect", "--load", "the same command continues a run, but not from Megatron's checkpoints")
    it.keys["train.precision"] = "bf16" if "--bf16" in it else "fp16" if "--fp16" in it else "fp32"


def _data(it: Conversion) -> None:
    if "--data-path" in it:
        _, *weighted = re.split(r"(?:^| )(\d*\.?\d+) ", str(it.get("--data-path")))
        pairs = zip(weighted[::2], weighted[1::2], strict=True)
        sources: list[Any] = [{"path": path, "weight": float(weight)} for weight, path in pairs]
        it.keys["data.sources"] = sources or re.findall(r"(?:<[^<>]*>|\S)+", str(it.get("--data-path")))
    shares = [float(each) for each in re.findall(r"\d*\.?\d+", str(it.get("--split", "969,30,1")))]
    if sum(shares[1:]):  # the share for testing is held out with that for validation
        it.keys["data.validation"] = round(sum(shares[1:]) / sum(shares), 6)


def _schedule(it: Conversion) -> None:
    keys = it.keys
    batch = it.number("--global-batch-size", 1) or 1

    def iterations(stem: str, default: Any = None) -> Any:
        return it.number(f"{stem}-samples") // batch if f"{stem}-samples" in it else it.number(f"{stem}-iters", default)

    if length := iterations("--train"):
        keys["train.iterations"] = length
    decay = iterations("--lr-decay", length)
    keys["optim.warmup"] = round(it.number("--lr-warmup-fraction", 0) * (decay or 0)) or iterations("--lr-warmup", 0)
    keys["optim.betas"] = [it.number("--adam-beta1", 0.9), it.number("--adam-beta2", 0.999)]
    floor = it.number("--min-lr", 0)
    style = it.get("--lr-decay-style", "linear")
    keys["optim.min_lr_ratio"] = round(floor / (it.number("--lr", 1) or 1), 12)
    keys["optim.schedule"] = style if style in ("constant", "linear", "cosine") else "cosine"
    if keys["optim.schedule"] != style:
        it.unsupported("--lr-decay-style", f"{style} is not translated, and cosine stands in for it")
    if decay and length and decay < length:  # the schedule of a shorter run, and then its floor
        keys["train.iterations"] = decay
        rest = {"train.iterations": length} | (
            {} if style == "constant" else {"optim.schedule": "constant", "optim.lr": floor}
        )
        keys["phases"] = [{"start": decay + 1, "set": rest}]
    elif decay and length and decay > length:
        it.unsupported(
            "--lr-decay-iters" if "--lr-decay-iters" in it else "--lr-decay-samples", "the decay ends with the run"
        )
    if samples := it.number("--eval-iters", 100) * batch:
        keys["train.validate_samples"] = samples


def _optimizer(it: Conversion) -> None:
    if (kind := str(it.get("--optimizer", "adam"))) in ("muon", "dist_muon"):
        it.muon("--optimizer")
    elif kind != "adam":
        it.unsupported("--optimizer", "AdamW stands in for it; optim.kind takes muon or a class of your own")
    if "--decoupled-lr" in it and (rate := it.keys.get("optim.lr")):
        tables = ["*embed_tokens*", *(["*lm_head*"] if any(flag in it for flag in _UNTYING) else [])]
        it.keys["optim.groups"] = [{"match": tables, "lr_scale": it.number("--decoupled-lr") / rate}]


def _layout(it: Conversion, devices: int | None) -> None:
    sizes = "--tensor-model-parallel-size", "--context-parallel-size", "--pipeline-model-parallel-size"
    group = math.prod(it.number(flag, 1) for flag in sizes)
    if not devices and str(it.get("--nproc-per-node")).isdecimal() and str(it.get("--nnodes", 1)).isdecimal():
        devices = it.number("--nproc-per-node") * it.number("--nnodes", 1)
    if not devices:
        it.note("to do", "--nproc-per-node", "the script does not tell its GPUs; set parallel.data, or give --devices")
    it.keys["parallel.data"] = max((devices or 1) // (group or 1), 1)
    if isinstance(expert := it.keys.get("parallel.expert"), int) and expert > 0 and it.keys["parallel.data"] % expert:
        size = it.keys["parallel.expert"] = math.gcd(expert, it.keys["parallel.data"])
        it.note(
            "to do", "--expert-model-parallel-size", f"it must divide parallel.data here, so {size} stands in for it"
        )
    it.keys["parallel.sequence"] = "--sequence-parallel" in it
    it.keys["parallel.zero"] = int("--use-distributed-optimizer" in it or "--overlapped-distributed-optimizer" in it)
    it.keys.setdefault("batch.global_size", it.number("--micro-batch-size", 1) * it.keys["parallel.data"])
    if kind := it.get("--recompute-granularity", "selective" if "--recompute-activations" in it else None):
        it.keys["memory.recompute"] = kind
