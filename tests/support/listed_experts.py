"""A user's own model, for `model.code`: a LLaMA whose MLPs are experts in an `nn.ModuleList`."""

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP


class ListedExpertsConfig(LlamaConfig):
    model_type = "listed_experts"
    num_local_experts: int = 3
    num_experts_per_tok: int = 2


class ListedExperts(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.chosen = config.num_experts_per_tok
        self.gate = nn.Linear(config.hidden_size, config.num_local_experts, bias=False)
        self.experts = nn.ModuleList(LlamaMLP(config) for _ in range(config.num_local_experts))

    def forward(self, x):
        rows = x.flatten(0, -2)
        weights, chosen = self.gate(rows).softmax(1).topk(self.chosen)
        out = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == number)
            if len(tokens):
                out = out.index_add(0, tokens, expert(rows[tokens]) * weights[tokens, slots, None])
        return out.view(x.shape)


class ListedExpertsForCausalLM(LlamaForCausalLM):
    config_class = ListedExpertsConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = ListedExperts(config)
        self.post_init()


AutoConfig.register(ListedExpertsConfig.model_type, ListedExpertsConfig, exist_ok=True)
AutoModelForCausalLM.register(ListedExpertsConfig, ListedExpertsForCausalLM, exist_ok=True)
