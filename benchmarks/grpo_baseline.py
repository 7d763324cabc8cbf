"""TRL's GRPOTrainer: on rollouts that it is given, and on the task of `recipes/grpo.py`, printing a record a step."""

import json
import os
import runpy
import sys
import tempfile
import time

import datasets
import torch
from peft import LoraConfig
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from packtrain.data.cache.files import cache_root
from packtrain.data.documents.tokenizer import load_codec
from packtrain.data.documents.tokenizer_files import tokenizer_files
from packtrain.node.host import peak_resident_memory
from packtrain.recipe.paths import shipped_folder

EXAMPLE = shipped_folder() / "grpo.py"


def _settings(recipe, scratch, **more):
    optim = recipe.optim
    return GRPOConfig(
        str(scratch),
        learning_rate=optim.lr,
        lr_scheduler_type="constant",
        adam_beta2=optim.betas[1],
        weight_decay=optim.weight_decay,
        epsilon=recipe.objective.clip[0],
        epsilon_high=recipe.objective.clip[1],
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


def trl_losses(recipe, steps, scratch):
    """Each of `steps` has equally many rows, whose trained tokens follow their prompt."""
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
        _settings(recipe, scratch, per_device_train_batch_size=size, num_generations=size, max_steps=len(steps)),
        datasets.Dataset.from_list([{"prompt": "unused"}] * len(steps)),
        processing_class=AutoTokenizer.from_pretrained(scratch, pad_token="<|endoftext|>"),
    )
    trainer.train()
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


def main(micro_size, *overrides):
    answers, example = os.fdopen(os.dup(1), "w", buffering=1), runpy.run_path(str(EXAMPLE))
    os.dup2(2, 1)
    recipe, rollouts = example["RECIPE"].override(overrides), example["PROMPTS"] * example["GROUP"]
    steps = range(1, recipe.train.iterations + 1)
    asked = [each for step in steps for each in example["questions"](step, example["PROMPTS"])]

    def reward(completions, answer, **_):
        return [example["reward"](each[0]["content"], right) for each, right in zip(completions, answer, strict=True)]

    class Timer(TrainerCallback):
        def on_log(self, *_, logs, **__):
            record = {"time": time.time(), "global_batch_size": rollouts, "peak_memory_bytes": peak_resident_memory()}
            print(json.dumps(record | {"trained_tokens": rollouts * logs["completions/mean_length"]}), file=answers)

    batches = {
        "per_device_train_batch_size": int(micro_size),
        "gradient_accumulation_steps": rollouts // int(micro_size),
    }
    sampling = {"num_generations": example["GROUP"], "max_completion_length": example["NEW_TOKENS"]}
    with tempfile.TemporaryDirectory() as scratch:
        GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(recipe.model.source, dtype=torch.float32),
            reward,
            _settings(recipe, scratch, **batches, **sampling, num_train_epochs=1, shuffle_dataset=False),
            datasets.Dataset.from_list([{"prompt": messages, "answer": answer} for messages, answer in asked]),
            callbacks=[Timer()],
            peft_config=LoraConfig(
                r=recipe.lora.rank, lora_alpha=recipe.lora.alpha, target_modules=list(recipe.lora.targets)
            ),
        ).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
