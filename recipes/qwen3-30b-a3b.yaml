# Pre-training Qwen3-30B-A3B on 8 GPUs of 80 GB, each of which holds 16 of a layer's 128 experts.
#   packtrain train qwen3-30b-a3b data.sources=/shared/corpus model.tokenizer=Qwen/Qwen3-30B-A3B run.dir=/shared/qwen3-30b-a3b
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train qwen3-30b-a3b data.sources=/shared/corpus model.tokenizer=Qwen/Qwen3-30B-A3B run.dir=/shared/qwen3-30b-a3b
# Without the first two overrides it trains on stand-in data that needs no download, which is enough to measure speed.
model:
  preset: qwen3-30b-a3b
  tokenizer: bytes
moe: {balance: global, balance_weight: 0.001}
data:
  sources:
    - path: builtin:python-docs
  seq_len: 4096
batch: {global_size: 512, micro_size: 2}
parallel: {data: 8, expert: 8, zero: 3}
memory: {recompute: full}
optim: {lr: 3e-4, warmup: 100}
train: {iterations: 1000}
checkpoint: {every: 250}
run: {dir: runs/qwen3-30b-a3b}
