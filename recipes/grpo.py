"""GRPO on elastic ranks: teach SmolLM2-135M-Instruct to give the last word of a list, and nothing else.

    pip install peft
    python grpo.py [KEY=VALUE ...]

The samplers are Ray actors, and they work on the next batch while this one trains. The same command continues the run.
"""

import difflib
import random
import statistics
import sys

import ray
import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

import packtrain

SAMPLERS = 1
PROMPTS = 4  # in a step
GROUP = 8  # answers to each
NEW_TOKENS = 12
WORDS = """apple river stone cloud horse bread chair light paper grass house water table music tiger green night glass
    train beach mouse sugar piano storm shirt knife lemon sheep clock field snake money queen truck candy plant"""
RECIPE = packtrain.Recipe(
    model={"source": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    lora={"rank": 16, "alpha": 32, "targets": ["q_proj", "v_proj", "o_proj", "down_proj"]},
    objective={"kind": "policy", "clip": [0.2, 0.2]},
    data={"seq_len": 512},
    optim={"lr": 5e-4, "schedule": "constant", "warmup": 0, "weight_decay": 0},
    train={"iterations": 30},
    checkpoint={"every": 10},
    run={"dir": "runs/grpo"},
)


def questions(seed, count, held_out=False):
    """Each with its answer. The held-out ones have words that are never trained on."""
    draw, words = random.Random(seed), WORDS.split()
    lists = [draw.sample(words[:12] if held_out else words[12:], 3) for _ in range(count)]
    system = {"role": "system", "content": "Be brief."}
    return [([system, {"role": "user", "content": f"Last word of: {', '.join(each)}"}], each[-1]) for each in lists]


def reward(text, answer):
    """1 for the answer alone, and less the more a text differs from it."""
    return difflib.SequenceMatcher(None, text.strip().lower(), answer).ratio()


@ray.remote(max_restarts=-1, max_task_retries=-1)
class Sampler:
    """Every call brings its adapter, so one that is restarted on another node has nothing to catch up on."""

    def __init__(self, source, lora):
        self.tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets))
        self.model = get_peft_model(model, config).to("cuda" if torch.cuda.is_available() else "cpu").eval()
        self.model.merge_adapter()

    @torch.no_grad()
    def sample(self, adapter, asked, group, seed):
        """For each question, `group` rollouts with their rewards. A group of one is greedy."""
        self.model.unmerge_adapter()
        set_peft_model_state_dict(self.model, adapter)
        self.model.merge_adapter()
        torch.manual_seed(seed)
        prompts = self.tokenizer.apply_chat_template(
            [messages for messages, _ in asked], add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(self.model.device)
        ids, mask = prompts["input_ids"], prompts["attention_mask"]
        # A prompt is computed once for its whole group.
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, :-1]
        cache = self.model(ids[:, :-1], mask[:, :-1], position_ids=positions, logits_to_keep=1).past_key_values
        cache.batch_repeat_interleave(group)
        ids, mask = ids.repeat_interleave(group, 0), mask.repeat_interleave(group, 0)
        how = {"do_sample": group > 1, "max_new_tokens": NEW_TOKENS} | ({"top_k": 0} if group > 1 else {})
        out = self.model.generate(
            ids, attention_mask=mask, past_key_values=cache, return_dict_in_generate=True, output_logits=True, **how
        )
        logprobs = self.model.compute_transition_scores(out.sequences, out.logits, normalize_logits=True).tolist()
        rollouts = []
        for number, answer in enumerate(out.sequences[:, ids.shape[1] :].tolist()):
            prompt, end = ids[number][mask[number] == 1].tolist(), self.tokenizer.eos_token_id
            answer = answer[: answer.index(end) + 1] if end in answer else answer
            row = {"input_ids": prompt + answer, "loss_mask": [0] * len(prompt) + [1] * len(answer)}
            row["logprobs"] = [0.0] * len(prompt) + logprobs[number][: len(answer)]
            text = self.tokenizer.decode(answer, skip_special_tokens=True)
            rollouts.append((row, reward(text, asked[number // group][1])))
        return [rollouts[start : start + group] for start in range(0, len(rollouts), group)]


def with_advantages(group):
    rewards = [each for _, each in group]
    mean, spread = statistics.mean(rewards), statistics.stdev(rewards) + 1e-4
    return [row | {"advantages": (each - mean) / spread} for row, each in group]


def main(recipe):
    with packtrain.Trainer(recipe) as trainer:
        on_gpu = {"num_gpus": 1} if ray.available_resources().get("GPU") else {"num_cpus": 1}
        samplers = [Sampler.options(**on_gpu).remote(recipe.model.source, recipe.lora) for _ in range(SAMPLERS)]

        def start_sampling(asked, group, seed):
            adapter = ray.put(dict(trainer.weights(adapter=True)))
            shares = (asked[number::SAMPLERS] for number in range(SAMPLERS))
            return [
                each.sample.remote(adapter, share, group, seed) for each, share in zip(samplers, shares, strict=True)
            ]

        def groups_of(sampling):
            return [group for share in ray.get(sampling) for group in share]

        def evaluate():
            rewards = [group[0][1] for group in groups_of(start_sampling(questions(0, 64, held_out=True), 1, 0))]
            right = rewards.count(1) / len(rewards)
            print(
                f"held out, after {trainer.iteration} steps: reward {statistics.mean(rewards):.3f}, {right:.0%} right"
            )

        evaluate()
        first = trainer.iteration + 1
        sampling = start_sampling(questions(first, PROMPTS), GROUP, first)
        for step in range(first, recipe.train.iterations + 1):
            groups = groups_of(sampling)
            if step < recipe.train.iterations:  # with weights that will be one step old, which the ratio corrects for
                sampling = start_sampling(questions(step + 1, PROMPTS), GROUP, step + 1)
            trainer.step([row for group in groups for row in with_advantages(group)])
            print(
                f"step {step}: reward {statistics.mean(each for group in groups for _, each in group):.3f}", flush=True
            )
        evaluate()


if __name__ == "__main__":
    main(RECIPE.override(sys.argv[1:]))
