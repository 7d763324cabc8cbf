# LoRA on the text model of Qwen3.5-35B-A3B, with every expert, on 8 GPUs of 80 GB. The routers stay as they are.
# Install Packtrain's `recurrent` extra on every node, which has the kernels for its linear attention.
#   packtrain train qwen3.5-35b-a3b-lora data.sources=/shared/chats.jsonl run.dir=/shared/qwen3.5-35b-a3b-lora
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train qwen3.5-35b-a3b-lora data.sources=/shared/chats.jsonl run.dir=/shared/qwen3.5-35b-a3b-lora
model:
  source: Qwen/Qwen3.5-35B-A3B
lora: {rank: 16, alpha: 32}
data:
  sources:
    - path: data/pellin-rock.jsonl  # a stand-in
  seq_len: 4096
batch: {global_size: 32}
parallel: {data: 8, expert: 8}
memory: {recompute: full}
optim: {lr: 1e-4, weight_decay: 0}
train: {epochs: 2}
checkpoint: {every: 200}
run: {dir: runs/qwen3.5-35b-a3b-lora}
