"""A model of your own: Llama with a squared ReLU, whose gain each layer learns.

    packtrain train quickstart model.code=squared_relu model.config.model_type=squared_relu_llama parallel.tensor=1

Import this module before you load an export of the model with Transformers.
"""

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM


class SquaredReluConfig(LlamaConfig):
    model_type = "squared_relu_llama"


class SquaredRelu(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.gain * x.relu().square()


class SquaredReluForCausalLM(LlamaForCausalLM):
    config_class = SquaredReluConfig

    def __init__(self, config: SquaredReluConfig) -> None:
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp.act_fn = SquaredRelu()


AutoConfig.register(SquaredReluConfig.model_type, SquaredReluConfig)
AutoModelForCausalLM.register(SquaredReluConfig, SquaredReluForCausalLM)
