"""Adapters as PEFT makes and loads them."""

import json

import torch
from peft import AutoPeftModel, AutoPeftModelForCausalLM, LoraConfig, get_peft_model

from packtrain_models.adapters import PROJECTIONS
from tests.support import reference


def peft_model(base, **settings):
    """With neither matrix zero, so that both have gradients from the first iteration on."""
    torch.manual_seed(1)
    config = LoraConfig(**{"r": 3, "lora_alpha": 7, "target_modules": list(PROJECTIONS)} | settings)
    model = get_peft_model(reference.load(base), config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(0, 0.05)
    return model


def peft_adapter(base, folder, **settings):
    peft_model(base, **settings).save_pretrained(folder)
    return folder


def every_target(config):
    """PEFT's settings for all that LoRA can go on."""
    stacks = [name for name in config.architecture.projections if name in config.parameters]
    modules = [name for name in config.architecture.projections if name not in stacks]
    return {"target_modules": modules, "target_parameters": stacks or None}


def load_adapter(folder):
    """Load an adapter through the class and the base that its config names."""
    has_a_task = json.loads((folder / "adapter_config.json").read_text())["task_type"]
    return (AutoPeftModelForCausalLM if has_a_task else AutoPeftModel).from_pretrained(
        folder, experts_implementation="eager"
    )
