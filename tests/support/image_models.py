"""Tiny checkpoints of image-text models with their real processors, records for them, and Transformers' own result."""

import json
import random

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast
from transformers.image_utils import load_image

from packtrain.data.documents.tokenizer import _byte_codec
from packtrain.data.order.samples import Samples
from packtrain_models.from_transformers.examination import perturb
from packtrain_models.from_transformers.processor import load_processor
from packtrain_models.from_transformers.skeleton import transformers_config
from packtrain_models.from_transformers.vision_shrinking import shrunk_whole_config
from packtrain_models.from_transformers.whole_model import make_whole_model
from packtrain_models.published import text_config
from tests.support import reference
from tests.support.other_models import SMALL

_TEXT = {
    "vocab_size": 331,
    "hidden_size": 48,
    "intermediate_size": 101,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "num_hidden_layers": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": 256,
}
_TOWER = {"hidden_size": 24, "intermediate_size": 29, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 29, "depth": 2, "num_heads": 2, "out_hidden_size": 48}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_SMOL_TOKENS = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'image' %}MARKER{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def _rope(sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **more}}


def _qwen(text, tower, processor):
    return {
        "config": {"text_config": text, "vision_config": _QWEN_TOWER | {"patch_size": 4} | tower},
        "tokens": _QWEN_TOKENS,
        "marker": "<|vision_start|><|image_pad|><|vision_end|>",
        "processor": {"processor_class": processor},
        "images": ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 900}}),
    }


_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 7}
_GEMMA4 = {
    "tokens": _GEMMA_TOKENS | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    "marker": "<image_soft_token>",
    "processor": {"processor_class": "Gemma4Processor"},
    "images": ("Gemma4", {"patch_size": 2, "max_soft_tokens": 70, "pooling_kernel_size": 2}),
}
_GEMMA4_TEXT = SMALL["gemma4_text"] | {"vocab_size": 331, "vocab_size_per_layer_input": 331, "initializer_range": 0.02}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 12, "patch_size": 2, "pooling_kernel_size": 2}
IMAGE_MODELS = {
    "idefics3": {  # SmolVLM
        "config": {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _TOWER | {"image_size": 16, "patch_size": 4},
            "scale_factor": 2,
            "pad_token_id": 0,
        },
        "tokens": {"image_token": "<image>"},
        "more_tokens": [*_SMOL_TOKENS, *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))],
        "marker": "<image>",
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        "images": ("Idefics3", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
    },
    "llava": {
        "config": {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _TOWER | {"model_type": "clip_vision_model", "image_size": 12, "patch_size": 4},
        },
        "tokens": {"image_token": "<image>"},
        "marker": "<image>",
        "processor": {
            "processor_class": "LlavaProcessor",
            "patch_size": 4,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        "images": ("CLIP", {"size": {"shortest_edge": 12}, "crop_size": {"height": 12, "width": 12}}),
    },
    "gemma3": {
        "config": {
            "text_config": _TEXT | _SLIDING | {"query_pre_attn_scalar": 16},
            "vision_config": _TOWER | {"image_size": 24, "patch_size": 4, "vision_use_head": False},
            "mm_tokens_per_image": 9,
        },
        "tokens": _GEMMA_TOKENS,
        "marker": "<start_of_image>",
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 9},
        "images": ("Gemma3", {"size": {"height": 24, "width": 24}}),
    },
    "mistral3": {
        "config": {
            "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _TOWER | {"head_dim": 12, "image_size": 40, "patch_size": 4},
        },
        "tokens": {"image_token": "[IMG]"},
        "more_tokens": ["[IMG_BREAK]", "[IMG_END]"],
        "marker": "[IMG]",
        "processor": {"processor_class": "PixtralProcessor", "patch_size": 4, "spatial_merge_size": 2},
        "images": ("Pixtral", {"size": {"longest_edge": 40}, "patch_size": {"height": 4, "width": 4}}),
    },
    "qwen2_5_vl": _qwen(
        {key: value for key, value in _TEXT.items() if key != "head_dim"} | _rope([2, 3, 3]),
        {"window_size": 16, "fullatt_block_indexes": [1]},
        "Qwen2_5_VLProcessor",
    ),
    "qwen3_vl": _qwen(
        _TEXT | _rope([4, 2, 2], mrope_interleaved=True),
        {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]},
        "Qwen3VLProcessor",
    ),
    "qwen3_5": _qwen(
        SMALL["qwen3_5_text"] | {"vocab_size": 331} | _rope([2, 1, 1], partial_rotary_factor=0.5),
        {"num_position_embeddings": 25},
        "Qwen3VLProcessor",
    ),
    "gemma4": _GEMMA4
    | {
        "config": {
            "text_config": _GEMMA4_TEXT | {"use_bidirectional_attention": "vision"},
            "vision_config": _GEMMA4_TOWER | {"position_embedding_size": 64, "use_clipped_linears": True},
        }
    },
}


def save_tokenizer(folder, named, more, marker):
    """Write a tokenizer of bytes with these special tokens, and return the ids of the named ones."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_byte_codec().definition),
        eos_token="<|endoftext|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=named,
    )
    tokenizer.add_tokens(more, special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", marker)
    tokenizer.save_pretrained(folder)
    return {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}


def image_model(folder, name):
    """Write a checkpoint of this `model_type` with random weights, and return its folder."""
    about = json.loads(json.dumps(IMAGE_MODELS[name]))
    ids = save_tokenizer(folder, about["tokens"], about.get("more_tokens", []), about["marker"])
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(name, **about["config"], **ids))
    with torch.no_grad():  # Gemma 3's projector starts as zeros, which would hide the tower
        for parameter in model.parameters():
            parameter += 0.03 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    kind, settings = about["images"]
    settings |= {"image_processor_type": f"{kind}ImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "processor_config.json").write_text(json.dumps(about["processor"]))
    return folder


def shrunk_whole_model(folder, model_type):
    """Save a small image-text model from Transformers' defaults, without a processor, and return it."""
    raw = transformers_config({"model_type": model_type}).to_dict()
    settings, _ = shrunk_whole_config(raw, text_config(raw))
    torch.manual_seed(0)
    perturb(model := make_whole_model(settings, "cpu").eval())
    model.save_pretrained(folder)
    return model


def noise(path, size, seed):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)).save(path)
    return path


def image_records(folder, count=23, counts=(1, 0, 2, 0, 1), pairs=False):
    """Write records that have `counts` images in turn, of uneven sizes, and return their file."""
    draw = random.Random(0)
    records = []
    for number in range(count):
        names = [f"{number}-{each}.png" for each in range(counts[number % len(counts)])]
        for each, name in enumerate(names):
            noise(folder / name, (draw.randint(23, 47), draw.randint(23, 47)), [number, each])
        question = {"role": "user", "content": "See " + " and ".join(["<image>"] * len(names)) + "?" * (number % 3)}
        answer, other = ({"role": "assistant", "content": f"{draw.getrandbits(draw.randint(20, 70))}"} for _ in "ab")
        turns = {"prompt": [question], "chosen": [answer], "rejected": [other]}
        records.append((turns if pairs else {"messages": [question, answer]}) | {"images": names})
    (folder / "records.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return folder / "records.jsonl"


def with_parts(message):
    first, *rest = message["content"].split("<image>")
    texts = [{"type": "text", "text": text} for text in (first, *rest)]
    return message | {"content": [texts[0], *(part for text in texts[1:] for part in ({"type": "image"}, text))]}


def processed(processor, messages, paths):
    """Return the processor's inputs for one conversation, and the number of tokens before its last answer."""
    messages = list(map(with_parts, messages))
    images = [load_image(str(path)) for path in paths] or None

    def inputs(turns, **options):
        text = processor.tokenizer.apply_chat_template(turns, tokenize=False, **options)
        return processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")

    return inputs(messages), inputs(messages[:-1], add_generation_prompt=True)["input_ids"].shape[1]


def answer_losses(model, processor, messages, paths):
    """Return the loss of each token of the last answer, from Transformers' model and processor on this one record."""
    inputs, start = processed(processor, messages, paths)
    logits = model(**inputs, use_cache=False).logits[0]
    return F.cross_entropy(logits[start - 1 : -1], inputs["input_ids"][0, start:], reduction="none")


def records_by_iteration(result, path):
    """Yield the records that each iteration has trained on, with the paths of their images."""
    records = [json.loads(line) for line in path.read_text().splitlines()]
    data = result.prepared.data
    for iteration in result["iteration"]:
        rows = Samples(data.plan, data.root).train(data.plan.phase(iteration).samples(iteration))
        chosen = [records[each.row - 1] for row in rows.documents for each in row if each.answer != "rejected"]
        yield [(record, [path.parent / name for name in record["images"]]) for record in chosen]


def load_whole(folder, vision="all"):
    """Load Transformers' model, with as much frozen as `model.vision` leaves so."""
    model, found = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(found.values())
    for name, parameter in model.named_parameters():
        is_text = any(part in name for part in ("language_model", "text_model", "lm_head"))
        is_projector = any(part in name for part in ("projector", "connector", "merger", "embed_vision"))
        parameter.requires_grad_(is_text or vision == "all" or (vision == "projector" and is_projector))
    return model


def train_one_record_at_a_time(model, folder, result, path):
    """Train Transformers' model on the run's records, and return each iteration's loss and gradient norm in turn."""
    optim, processor = result.prepared.recipe.optim, load_processor(folder)
    adam = reference.adamw([each for each in model.parameters() if each.requires_grad], optim)
    curve = []
    for records, lr in zip(records_by_iteration(result, path), result["lr"], strict=True):
        loss = torch.cat([answer_losses(model, processor, each["messages"], paths) for each, paths in records]).mean()
        loss.backward()
        curve += [loss.item(), reference.step(adam, optim, lr)]
    return curve
