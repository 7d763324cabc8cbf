"""Reinforcement learning on episodes of two turns, in which SmolLM2-135M-Instruct uses a tool.

    python tool_episodes.py [KEY=VALUE ...]

The model is asked for the locker number of a person. Its first answer goes to a directory, which looks up any name in
it, and its second answer earns the reward. The same command continues the run.
"""

import random
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

import packtrain

NAMES = ("Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry")
QUESTIONS, GROUP = 4, 8  # in a step, and the episodes for each question
RECIPE = packtrain.Recipe(
    model={"source": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    lora={"rank": 16, "alpha": 32},
    objective="policy",
    data={"seq_len": 256},
    optim={"lr": 3e-4, "schedule": "constant", "warmup": 0, "weight_decay": 0},
    train={"iterations": 20},
    run={"dir": "runs/tool-episodes"},
)


def look_up(query, lockers):
    """This is the tool."""
    found = [f"{name} has locker {number}." for name, number in lockers.items() if name in query]
    return " ".join(found) or "No such name."


def episode(trainer, name, lockers):
    """Return the rollout of a whole episode, in which both answers are trained, and its reward."""
    system = {"role": "system", "content": "First say whom to look up. Then say the number."}
    question = {"role": "user", "content": f"Which locker does {name} have?"}
    [[query]] = trainer.sample([[system, question]], max_tokens=8)
    reply = {"role": "user", "content": f"Directory: {look_up(query['text'], lockers)}"}
    [[rollout]] = trainer.sample([trainer.extend(query, [reply])], max_tokens=10)
    return rollout, float(str(lockers[name]) in rollout["text"])


def main(recipe):
    # Each episode has a thread, and the sampler batches the calls that come together.
    with packtrain.Trainer(recipe) as trainer, ThreadPoolExecutor(QUESTIONS * GROUP) as threads:
        while trainer.iteration < recipe.train.iterations:
            draw = random.Random(trainer.iteration)
            lockers = {name: draw.randrange(10, 100) for name in NAMES}
            asked = draw.sample(NAMES, QUESTIONS)
            groups = [[threads.submit(episode, trainer, name, lockers) for _ in range(GROUP)] for name in asked]
            rows, means = [], []
            for group in groups:
                rollouts, rewards = zip(*(each.result() for each in group), strict=True)
                means.append(mean := statistics.mean(rewards))
                rows += [row | {"advantages": reward - mean} for row, reward in zip(rollouts, rewards, strict=True)]
            trainer.step(rows, metrics={"reward": statistics.mean(means)})


if __name__ == "__main__":
    main(RECIPE.override(sys.argv[1:]))
