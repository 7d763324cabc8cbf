# Llama 2 7B on 8 GPUs of 80 GB. It gives the same result as llama2-7b-tp4-dp2.
#   packtrain train llama2-7b-tp1-dp8 data.sources=/shared/corpus model.tokenizer=meta-llama/Llama-2-7b-hf run.dir=/shared/llama2-7b-tp1-dp8
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train llama2-7b-tp1-dp8 data.sources=/shared/corpus model.tokenizer=meta-llama/Llama-2-7b-hf run.dir=/shared/llama2-7b-tp1-dp8
# Without the first two overrides it trains on stand-in data that needs no download, which is enough to measure speed.
model:
  preset: llama2-7b
  tokenizer: bytes
data:
  sources:
    - path: builtin:python-docs
  seq_len: 4096
batch: {global_size: 256}
parallel: {tensor: 1, pipeline: 1, data: 8, zero: 2}
optim: {lr: 3e-4, warmup: 100, eps: 1e-5}
train: {iterations: 1000}
checkpoint: {every: 250}
run: {dir: runs/llama2-7b-tp1-dp8}
