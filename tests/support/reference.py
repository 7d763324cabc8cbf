"""The independent reference: Transformers' models with torch's AdamW, in one process, a document at a time."""

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification


def make_model(folder, settings, seed=0):
    """Save a random model whose norms and biases are not their defaults, so that a misplaced one shows."""
    torch.manual_seed(seed)
    settings = dict(settings)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(settings.pop("model_type"), **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith(("correction_bias", "layer_scalar")):
                buffer += 0.1 * torch.randn_like(buffer)
    calmed(model).save_pretrained(folder)
    return folder


def calmed(model):
    """Change the initial values with which a random model would amplify rounding errors.

    Gemma 4 does not scale its attention scores, and it normalises each sublayer's output. With norm weights near 1, a
    change in the last place of the weights moves the logits by 1e-4 after four updates, whatever the initial spread.

    A head of Qwen3.5's delta rule can forget its state at once. Its decay's gradient is then 1e-5 of the other heads',
    and Muon scales the rounding errors in that up to a step.
    """
    for name, parameter in model.named_parameters():
        if name.endswith("linear_attn.A_log"):
            parameter.data -= 3
    for name, parameter in model.named_parameters() if model.config.model_type.startswith("gemma4") else ():
        parameter.data *= 0.3 if "q_norm" in name else 0.1 if "post_" in name else 1
    return model


def through_four_bits(values):
    """Return the values after bitsandbytes has quantised them to NF4 and widened them again."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    flat = F.pad(values.flatten(), (0, values.numel() % 2))  # an odd size would be compiled
    return dequantize_4bit(*quantize_4bit(flat, quant_type="nf4"))[: values.numel()].view(values.shape)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def load_classifier(folder, **settings):
    return AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", **settings
    )


def documents(input_ids, labels, position_ids):
    """The ids and the labels of each one that has a target."""
    for ids, targets, positions in zip(*map(torch.as_tensor, (input_ids, labels, position_ids)), strict=True):
        starts = (positions == 0).nonzero()[1:, 0]
        for document, wanted in zip(ids.tensor_split(starts), targets.tensor_split(starts), strict=True):
            if (wanted != -100).any():
                yield document, wanted


def summed_loss(model, input_ids, labels, position_ids):
    each = documents(input_ids, labels, position_ids)
    total = sum(
        F.cross_entropy(model(ids[None], use_cache=False).logits[0], wanted, reduction="sum") for ids, wanted in each
    )
    return total, int((torch.as_tensor(labels) != -100).sum())


def adamw(parameters, optim):
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": optim.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=optim.betas, eps=optim.eps)


def step(adam, optim, rate):
    """Returns the gradient's norm before clipping."""
    norm = torch.nn.utils.clip_grad_norm_([p for group in adam.param_groups for p in group["params"]], optim.clip)
    for group in adam.param_groups:
        group["lr"] = rate
    adam.step()
    adam.zero_grad()
    return norm.item()


def train(folder, batches, optim, rates):
    """Each iteration's loss and gradient norm, and the final weights."""
    model, losses, norms = load(folder), [], []
    adam = adamw(list(model.parameters()), optim)
    for rows, rate in zip(batches, rates, strict=True):
        total, count = summed_loss(model, rows.input_ids, rows.labels, rows.position_ids)
        (total / count).backward()
        losses.append(total.item() / count)
        norms.append(step(adam, optim, rate))
    return losses, norms, {name: parameter.detach() for name, parameter in model.named_parameters()}
