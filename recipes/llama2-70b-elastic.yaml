# Llama 2 70B on 32 to 256 GPUs of 80 GB that come and go. The run chooses its layout for those that it has.
#   packtrain train llama2-70b-elastic data.sources=/shared/corpus model.tokenizer=meta-llama/Llama-2-7b-hf run.dir=/shared/llama2-70b-elastic
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train llama2-70b-elastic data.sources=/shared/corpus model.tokenizer=meta-llama/Llama-2-7b-hf run.dir=/shared/llama2-70b-elastic
# Without the first two overrides it trains on stand-in data that needs no download, which is enough to measure speed.
model:
  preset: llama2-70b
  tokenizer: bytes
data:
  sources:
    - path: builtin:python-docs
  seq_len: 4096
batch: {global_size: 1024}
parallel: {devices: [32, 256]}
optim: {lr: 1.5e-4, warmup: 100, eps: 1e-5}
train: {iterations: 1000}
checkpoint: {every: 250}
run: {dir: runs/llama2-70b-elastic}
