"""TRL's GRPOTrainer: on rollouts that it is given, and on a recipe's prompts, printing a record a step."""

import json
import os
import sys
import tempfile
import time

import datasets
import torch
from peft import LoraConfig
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from packtrain import Recipe
from packtrain.data.cache.files import cache_root
from packtrain.data.documents.tokenizer import load_codec
from packtrain.data.documents.tokenizer_files import tokenizer_files
from packtrain.data.prompt_sets import prompts_of
from packtrain.preparation.sampling import load_reward
from packtrain.tools.data import prepare


def _settings(recipe, scratch, **more):
    optim, loss = recipe.optim, recipe.objective.loss or "dapo"
    low, high = recipe.objective.clip or (0.2, 0.2)
    return GRPOConfig(
        str(scratch),
        learning_rate=optim.lr,
        lr_scheduler_type="constant",
        adam_beta2=optim.betas[1],
        weight_decay=optim.weight_decay,
        loss_type="grpo" if loss == "gspo" else loss,
        importance_sampling_level="sequence" if loss == "gspo" else "token",
        epsilon=low,
        epsilon_high=1 + high if loss == "cispo" else high,
        beta=recipe.objective.beta or 0.0,
        use_bias_correction_kl=False,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **more,
    )


def trl_steps(recipe, steps, scratch):
    """Return each step's loss and gradient norm. The steps have equally many rows, each a prompt and its answer."""
    for name, content in tokenizer_files(load_codec(None, None, cache_root()), None).items():
        (scratch / name).write_bytes(content)

    def padded(lists, side):
        return pad_sequence([torch.tensor(each) for each in lists], True, padding_side=side)

    class OnTheseRollouts(GRPOTrainer):
        def _generate_and_score_completions(self, _):
            rows = [(row, row["loss_mask"].index(1)) for row in steps[self.state.global_step]]
            batch = {
                "prompt_ids": padded((row["input_ids"][:first] for row, first in rows), "left"),
                "prompt_mask": padded(([1] * first for _, first in rows), "left"),
                "completion_ids": padded((row["input_ids"][first:] for row, first in rows), "right"),
                "completion_mask": padded((row["loss_mask"][first:] for row, first in rows), "right"),
                "old_per_token_logps": padded((row["logprobs"][first:] for row, first in rows), "right"),
                "advantages": torch.tensor([row["advantages"] for row, _ in rows]),
            }
            ids, mask = (torch.cat((batch[f"prompt_{key}"], batch[f"completion_{key}"]), 1) for key in ("ids", "mask"))
            with torch.no_grad():
                initial = self._get_per_token_logps_and_entropies(
                    self.ref_model, ids, mask, len(batch["completion_ids"][0])
                )
            return batch | {"ref_per_token_logps": initial[0], "num_items_in_batch": batch["completion_mask"].sum()}

    size = len(steps[0])
    trainer = OnTheseRollouts(
        recipe.model.source,
        lambda completions, **_: [0.0] * len(completions),
        _settings(
            recipe,
            scratch,
            per_device_train_batch_size=size,
            num_generations=size,
            max_steps=len(steps),
            max_completion_length=recipe.data.seq_len,
        ),
        datasets.Dataset.from_list([{"prompt": "unused"}] * len(steps)),
        processing_class=AutoTokenizer.from_pretrained(scratch, pad_token="<|endoftext|>"),
    )
    trainer.train()
    return {key: [each[key] for each in trainer.state.log_history if key in each] for key in ("loss", "grad_norm")}


def main(path, micro_size, generation="generate"):
    """Train a recipe that has `rollouts`, on the same prompts in the same order."""
    answers, recipe = os.fdopen(os.dup(1), "w", buffering=1), Recipe.load(path)
    os.dup2(2, 1)
    section, data = recipe.rollouts, prepare(recipe, on_cluster=False)
    rollouts, grade = recipe.batch.global_size * section.group, load_reward(section).function()
    asked = [each.record for n in range(data.iterations) for each in prompts_of(n + 1, data.plan, data.corpora)]
    rows = [
        {
            "prompt": [{"role": "system", "content": each["system"]}, {"role": "user", "content": each["prompt"]}],
            "record": each,
        }
        for each in asked
    ]

    def reward(completions, record, **_):
        return [grade(its, each[0]["content"]) for each, its in zip(completions, record, strict=True)]

    class Timer(TrainerCallback):
        def on_log(self, *_, logs, **__):
            if "completions/mean_length" in logs:
                print(json.dumps({"time": time.time(), "answer_tokens": logs["completions/mean_length"]}), file=answers)

    settings = {
        "per_device_train_batch_size": int(micro_size),
        "gradient_accumulation_steps": rollouts // int(micro_size),
        "num_generations": section.group,
        "max_completion_length": section.max_tokens,
        "use_transformers_continuous_batching": generation == "continuous",
    }
    with tempfile.TemporaryDirectory() as scratch:
        GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(recipe.model.source, dtype=torch.float32),
            reward,
            _settings(recipe, scratch, **settings, num_train_epochs=1, shuffle_dataset=False),
            datasets.Dataset.from_list(rows),
            callbacks=[Timer()],
            peft_config=LoraConfig(
                r=recipe.lora.rank, lora_alpha=recipe.lora.alpha, target_modules=list(recipe.lora.targets)
            ),
        ).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
