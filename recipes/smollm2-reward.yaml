# SmolLM2-135M-Instruct becomes a reward model that prefers short answers. For a GPU, add train.device=cuda.
#   packtrain train smollm2-reward
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train smollm2-reward
#   packtrain export runs/smollm2-reward my-reward-model
# reward_model.py shows how reinforcement learning uses the export.
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {rank: 16, alpha: 32}
objective: {kind: reward, center: 0.01}
data:
  sources:
    - path: data/short-answers.jsonl  # model-written and model-labelled
  seq_len: 256
  validation: 0.2
batch: {global_size: 3}
optim: {lr: 2e-4, schedule: linear, warmup: 2, weight_decay: 0}
train: {iterations: 8, validate_every: 0.25, device: cpu}
run: {dir: runs/smollm2-reward}
