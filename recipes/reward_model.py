"""A reward for reinforcement learning that comes from an exported reward model.

    REWARD_MODEL=$PWD/my-reward-model packtrain train smollm2-grpo rollouts.reward=reward_model:reward

Each process that computes rewards loads the model once, on its CPU. On a cluster, set the variable on every node, or
write your model's name into a copy of this file.
"""

import functools
import os

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer


@functools.cache
def _loaded():
    folder = os.environ["REWARD_MODEL"]
    return AutoTokenizer.from_pretrained(folder), AutoModelForSequenceClassification.from_pretrained(folder)


@torch.no_grad()
def reward(record, text):
    tokenizer, model = _loaded()
    turns = [{"role": "user", "content": record["prompt"]}, {"role": "assistant", "content": text}]
    return model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item()
