# LoRA on Llama 3.1 70B in four bits, on four GPUs of 24 GiB. The model is gated: set HF_TOKEN.
#   packtrain train llama3.1-70b-qlora-pp4 data.sources=/shared/chats.jsonl run.dir=/shared/llama3.1-70b-qlora-pp4
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train llama3.1-70b-qlora-pp4 data.sources=/shared/chats.jsonl run.dir=/shared/llama3.1-70b-qlora-pp4
model:
  source: meta-llama/Llama-3.1-70B-Instruct
  quantize: nf4  # needs bitsandbytes
lora: {rank: 16, alpha: 32}
data:
  sources:
    - path: data/pellin-rock.jsonl  # a stand-in
  seq_len: 2048
batch: {global_size: 16, micro_size: 1}
parallel: {pipeline: 4}
memory: {recompute: full}
optim: {lr: 1e-4, weight_decay: 0}
train: {epochs: 2}
checkpoint: {every: 200}
run: {dir: runs/llama3.1-70b-qlora-pp4}
