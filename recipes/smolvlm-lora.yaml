# LoRA on SmolVLM-256M, on any CPU: it learns to say in which corner of a generated picture a shape lies.
#   packtrain train smolvlm-lora
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train smolvlm-lora run.dir=/shared/smolvlm-lora
model:
  source: HuggingFaceTB/SmolVLM-256M-Instruct
  vision: frozen
  processor:  # one tile of 256 x 256 pixels for each image, which makes 16 tokens
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
lora: {rank: 8}
data:
  sources: [builtin:corners]
  seq_len: 176
batch: {global_size: 2}
optim: {lr: 1e-3, warmup: 3, weight_decay: 0}
train: {iterations: 30, device: cpu}
checkpoint: {every: 10}
run: {dir: runs/smolvlm-lora}
