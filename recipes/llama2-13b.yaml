# Llama 2 13B on 32 GPUs of 80 GB.
#   packtrain train llama2-13b data.sources=/shared/corpus model.tokenizer=meta-llama/Llama-2-7b-hf run.dir=/shared/llama2-13b
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train llama2-13b data.sources=/shared/corpus model.tokenizer=meta-llama/Llama-2-7b-hf run.dir=/shared/llama2-13b
# Without the first two overrides it trains on stand-in data that needs no download, which is enough to measure speed.
model:
  preset: llama2-13b
  tokenizer: bytes
data:
  sources:
    - path: builtin:python-docs
  seq_len: 4096
batch: {global_size: 512}
parallel: {tensor: 2, pipeline: 1, data: 16, zero: 1, sequence: true}
memory: {recompute: selective}
optim: {lr: 3e-4, warmup: 100, eps: 1e-5}
train: {iterations: 1000}
checkpoint: {every: 250}
run: {dir: runs/llama2-13b}
