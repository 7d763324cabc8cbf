"""A recipe's model and rows as Transformers takes them, for the baselines."""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from packtrain.model.files import model_config
from tests.support.reference import documents


def load_model(recipe, device, dtype):
    if recipe.model.quantize:
        settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
        return AutoModelForCausalLM.from_pretrained(
            recipe.model.source, dtype=dtype, quantization_config=settings, device_map=device
        )
    if recipe.model.source:
        return AutoModelForCausalLM.from_pretrained(recipe.model.source, dtype=dtype).to(device)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**model_config(recipe.model).to_hf()), dtype=dtype)


def micro_batches(rows, setting, device):
    """The model's arguments. `setting` is `packed,ROWS`, or `documents,COUNT` for padding after sorting by length."""
    form, size = setting.split(",")
    arrays = [torch.from_numpy(each).to(device) for each in (rows.input_ids, rows.labels, rows.position_ids)]
    common = {"num_items_in_batch": int((rows.labels != -100).sum()), "use_cache": False}
    if form == "packed":  # with position ids and no mask or cache, Transformers keeps packed documents apart
        for ids, labels, positions in zip(*(each.split(int(size)) for each in arrays), strict=True):
            yield common | {"input_ids": ids, "labels": labels, "shift_labels": labels, "position_ids": positions}
        return
    ordered = sorted(documents(*(each.cpu() for each in arrays)), key=lambda each: len(each[0]))
    for start in range(0, len(ordered), int(size)):  # padding at the end is never attended to, so it needs no mask
        ids, targets = zip(*ordered[start : start + int(size)], strict=True)
        labels = pad_sequence(targets, True, -100).to(device)
        yield common | {"input_ids": pad_sequence(ids, True).to(device), "labels": labels, "shift_labels": labels}
