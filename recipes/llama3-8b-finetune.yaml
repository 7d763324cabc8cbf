# Chat fine-tuning of Llama 3 8B on 8 GPUs of 80 GB. The model is gated: set HF_TOKEN.
#   packtrain train llama3-8b-finetune data.sources=/shared/chats.jsonl run.dir=/shared/llama3-8b-finetune
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train llama3-8b-finetune data.sources=/shared/chats.jsonl run.dir=/shared/llama3-8b-finetune
model:
  source: meta-llama/Meta-Llama-3-8B-Instruct
data:
  sources:
    - path: data/pellin-rock.jsonl  # a stand-in
  seq_len: 8192
batch: {global_size: 32}
parallel: {tensor: 2, data: 4, zero: 1, sequence: true}
optim: {lr: 1e-5, weight_decay: 0}
train: {epochs: 2}
checkpoint: {every: 200}
run: {dir: runs/llama3-8b-finetune}
