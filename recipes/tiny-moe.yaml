# A small Qwen3-MoE on Python's own documentation, on any machine: two replicas on the CPU, with four experts each.
#   packtrain train tiny-moe
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train tiny-moe
model:
  preset: tiny-moe
moe: {balance: global, balance_weight: 0.01}
data:
  sources:
    - path: builtin:python-docs
  seq_len: 128
  validation: 0.03
batch: {global_size: 16}
parallel: {data: 2, expert: 2}
optim: {lr: 3e-3}
train: {iterations: 300, device: cpu, validate_every: 100}
checkpoint: {every: 100}
run: {dir: runs/tiny-moe}
