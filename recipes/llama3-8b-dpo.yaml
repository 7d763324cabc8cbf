# DPO on all weights of Llama 3 8B, on 8 GPUs of 80 GB. The model is gated: set HF_TOKEN.
#   packtrain train llama3-8b-dpo data.sources=/shared/pairs.jsonl run.dir=/shared/llama3-8b-dpo
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train llama3-8b-dpo data.sources=/shared/pairs.jsonl run.dir=/shared/llama3-8b-dpo
model:
  source: meta-llama/Meta-Llama-3-8B-Instruct
objective: {kind: dpo, beta: 0.1}
data:
  sources:
    - path: data/short-answers.jsonl  # a stand-in
  seq_len: 8192
batch: {global_size: 16}
parallel: {tensor: 2, data: 4, zero: 1, sequence: true}
optim: {lr: 5e-7, weight_decay: 0}
train: {epochs: 1}
checkpoint: {every: 200}
run: {dir: runs/llama3-8b-dpo}
