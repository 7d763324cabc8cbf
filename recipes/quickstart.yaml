# A small LLaMA on Python's own documentation, on any machine: two rank groups of two ranks, on the CPU.
#   packtrain train quickstart
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train quickstart
model:
  preset: tiny
data:
  sources:
    - path: builtin:python-docs
  seq_len: 128
  validation: 0.03
batch: {global_size: 16}
parallel: {tensor: 2, data: 2, zero: 1}
optim: {lr: 3e-3}
train: {iterations: 100, device: cpu, validate_every: 50}
checkpoint: {every: 50}
run: {dir: runs/quickstart}
