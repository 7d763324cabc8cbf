# LoRA on every projection of Llama 3 8B, on one GPU of 80 GB. The model is gated: set HF_TOKEN.
#   packtrain train llama3-8b-lora data.sources=/shared/chats.jsonl run.dir=/shared/llama3-8b-lora
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train llama3-8b-lora data.sources=/shared/chats.jsonl run.dir=/shared/llama3-8b-lora
model:
  source: meta-llama/Meta-Llama-3-8B-Instruct
lora: {rank: 16, alpha: 32}
data:
  sources:
    - path: data/pellin-rock.jsonl  # a stand-in
  seq_len: 4096
batch: {global_size: 16}
optim: {lr: 1e-4, weight_decay: 0}
train: {epochs: 2}
checkpoint: {every: 200}
run: {dir: runs/llama3-8b-lora}
