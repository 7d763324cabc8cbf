# GRPO teaches SmolLM2-135M-Instruct to name the first word of a list, and no other. For a GPU, add train.device=cuda.
#   packtrain train smollm2-grpo
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train smollm2-grpo
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {rank: 16, alpha: 32, targets: [q_proj, v_proj, o_proj, down_proj]}
objective: policy
rollouts:
  reward: first_word:is_right
  group: 8
  max_tokens: 12
data:
  sources:
    - path: data/first-word.jsonl  # drawn at random from a list of words
  seq_len: 128
batch: {global_size: 4}  # prompts, so a step has 32 rollouts
optim: {lr: 5e-4, schedule: constant, warmup: 0, weight_decay: 0}
evaluation:
  tasks:  # these lists have words that are never trained on
    - {name: held_out, path: data/first-word-held-out.jsonl, score: "first_word:is_right", max_tokens: 12}
train: {iterations: 30, validate_every: 10, device: cpu}
checkpoint: {every: 10}
run: {dir: runs/smollm2-grpo}
