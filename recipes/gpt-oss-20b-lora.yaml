# LoRA on the attention and on every expert of gpt-oss-20b, on 8 GPUs of 80 GB. Its MXFP4 weights are read into bf16.
#   packtrain train gpt-oss-20b-lora data.sources=/shared/chats.jsonl run.dir=/shared/gpt-oss-20b-lora
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train gpt-oss-20b-lora data.sources=/shared/chats.jsonl run.dir=/shared/gpt-oss-20b-lora
model:
  source: openai/gpt-oss-20b
lora: {rank: 16, alpha: 32}
data:
  sources:
    - path: data/pellin-rock.jsonl  # a stand-in
  seq_len: 4096
batch: {global_size: 32}
parallel: {data: 8, expert: 8}
optim: {lr: 1e-4, weight_decay: 0}
train: {epochs: 2}
checkpoint: {every: 200}
run: {dir: runs/gpt-oss-20b-lora}
