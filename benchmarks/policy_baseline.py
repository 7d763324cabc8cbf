"""The baseline of `benchmarks.shared_prefixes policy`: the training step of TRL's GRPOTrainer on given rollouts.

TRL's chunked output layer is written for Triton, and on a CPU its fallback takes longer than all the rest of the step.
So the baseline computes plain logits for the answers' tokens instead, which makes it several times faster here.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import datasets
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.shared_prefixes import ANSWER_TOKENS, ANSWERS, PROMPT_TOKENS, PROMPTS, rollouts
from packtrain import Recipe
from packtrain.data.cache.files import cache_root
from packtrain.data.documents.tokenizer import load_codec
from packtrain.data.documents.tokenizer_files import tokenizer_files
from packtrain.node.host import keep_freed_memory

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ROWS = PROMPTS * ANSWERS


class OnGivenRollouts(GRPOTrainer):
    def _get_per_token_logps_and_entropies(self, model, input_ids, _, logits_to_keep, **__):
        logits = model(input_ids=input_ids, logits_to_keep=logits_to_keep + 1, use_cache=False).logits[:, :-1]
        every = logits.log_softmax(-1)
        entropies = -torch.linalg.vecdot(every.detach().exp(), every.detach())
        return every.gather(2, input_ids[:, -logits_to_keep:, None])[..., 0], entropies, None

    def _generate_and_score_completions(self, _):
        rows = rollouts(self.state.global_step)[RANK::RANKS]
        ids, logprobs, advantages = (
            torch.tensor([row[key] for row in rows]) for key in ("input_ids", "logprobs", "advantages")
        )
        prompts, answers = ids.split((PROMPT_TOKENS, ANSWER_TOKENS), 1)
        return {
            "prompt_ids": prompts,
            "prompt_mask": torch.ones_like(prompts),
            "completion_ids": answers,
            "completion_mask": torch.ones_like(answers),
            "old_per_token_logps": logprobs[:, PROMPT_TOKENS:],
            "advantages": advantages,
            "num_items_in_batch": torch.tensor(ROWS * ANSWER_TOKENS),
        }


def main(path, micro_size, mode):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    keep_freed_memory()  # as Packtrain's ranks do
    recipe = Recipe.load(path)
    model = AutoModelForCausalLM.from_pretrained(recipe.model.source, dtype=torch.float32)
    for layer in model.model.layers if mode == "compiled" else ():
        layer.forward = torch.compile(layer.forward)

    class Timer(TrainerCallback):
        def on_log(self, *_, logs, **__):
            record = {"time": time.time(), "trained_tokens": ROWS * ANSWER_TOKENS, "loss": logs["loss"]}
            if RANK == 0:
                print(json.dumps(record), file=answers)

    with tempfile.TemporaryDirectory() as scratch:
        for name, content in tokenizer_files(load_codec(None, None, cache_root()), None).items():
            Path(scratch, name).write_bytes(content)
        settings = GRPOConfig(
            scratch,
            learning_rate=recipe.optim.lr,
            lr_scheduler_type="constant",
            adam_beta2=recipe.optim.betas[1],
            weight_decay=recipe.optim.weight_decay,
            per_device_train_batch_size=int(micro_size),
            gradient_accumulation_steps=ROWS // RANKS // int(micro_size),
            num_generations=ANSWERS,
            max_steps=100,
            gradient_checkpointing=False,
            ddp_find_unused_parameters=False,
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        OnGivenRollouts(
            model,
            lambda completions, **_: [0.0] * len(completions),
            settings,
            datasets.Dataset.from_list([{"prompt": "unused"}] * 100 * PROMPTS),
            processing_class=AutoTokenizer.from_pretrained(scratch, pad_token="<|endoftext|>"),
            callbacks=[Timer()],
        ).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
