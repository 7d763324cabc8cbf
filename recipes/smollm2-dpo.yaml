# SmolLM2-135M-Instruct learns to prefer short answers, by DPO through LoRA. For a GPU, add train.device=cuda.
#   packtrain train smollm2-dpo
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train smollm2-dpo
# To go on from another run, add model.source=runs/smollm2-lora.
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {rank: 16, alpha: 32}
objective: {kind: dpo, beta: 0.1}
data:
  sources:
    - path: data/short-answers.jsonl  # model-written and model-labelled
  seq_len: 256
  validation: 0.2
batch: {global_size: 3}
optim: {lr: 1e-4, schedule: linear, warmup: 2, weight_decay: 0}
train: {iterations: 8, validate_every: 2, device: cpu}
run: {dir: runs/smollm2-dpo}
