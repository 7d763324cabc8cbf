# Continued pre-training of Llama 3.1 8B on samples of 128K tokens, on 8 GPUs of 80 GB. The model is gated: set HF_TOKEN.
#   packtrain train llama3.1-8b-128k data.sources=/shared/books.jsonl run.dir=/shared/llama3.1-8b-128k
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train llama3.1-8b-128k data.sources=/shared/books.jsonl run.dir=/shared/llama3.1-8b-128k
model:
  source: meta-llama/Llama-3.1-8B
data:
  sources:
    - path: builtin:python-docs  # a stand-in
  seq_len: 131072
batch: {global_size: 32}
parallel: {devices: [4, 8], context: 4, zero: 2}
memory: {recompute: full}
optim: {lr: 1e-5}
train: {iterations: 500}
checkpoint: {every: 20}
run: {dir: runs/llama3.1-8b-128k}
