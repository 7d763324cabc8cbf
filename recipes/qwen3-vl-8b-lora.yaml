# LoRA on the text model and the vision tower of Qwen3-VL 8B, on one GPU of 80 GB. The projector trains in full.
#   packtrain train qwen3-vl-8b-lora data.sources=/shared/pictures.jsonl run.dir=/shared/qwen3-vl-8b-lora
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train qwen3-vl-8b-lora data.sources=/shared/pictures.jsonl run.dir=/shared/qwen3-vl-8b-lora
model:
  source: Qwen/Qwen3-VL-8B-Instruct
  vision: all
  processor:
    size: {shortest_edge: 65536, longest_edge: 1048576}  # pixels in an image: from 64 to 1,024 tokens
lora: {rank: 16, alpha: 32}
data:
  sources: [builtin:corners]  # a stand-in
  seq_len: 4096
batch: {global_size: 16}
memory: {recompute: full}
optim: {lr: 1e-4, weight_decay: 0}
train: {epochs: 2}
checkpoint: {every: 200}
run: {dir: runs/qwen3-vl-8b-lora}
