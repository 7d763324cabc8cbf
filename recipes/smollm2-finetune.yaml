# SmolLM2-135M learns Python's documentation, split over two ranks. For GPUs, add train.device=cuda.
#   packtrain train smollm2-finetune
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train smollm2-finetune
model:
  source: HuggingFaceTB/SmolLM2-135M
data:
  sources:
    - path: builtin:python-docs
  seq_len: 256
  validation: 0.03
batch: {global_size: 4}
parallel: {tensor: 2}
optim: {lr: 1e-4}
train: {iterations: 30, device: cpu, validate_every: 10, validate_samples: 8}
run: {dir: runs/smollm2-finetune}
