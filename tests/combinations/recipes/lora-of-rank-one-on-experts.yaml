# torch's grouped product refused the strides of a matrix with one row or one column.
model: {source: models/qwen3_moe, tokenizer: bytes}
lora: {rank: 1, alpha: 2.5}
data: {seq_len: 61, sources: [documents.jsonl]}
batch: {global_size: 5, micro_size: 2}
optim: {lr: 0.003, schedule: constant, warmup: 0, eps: 0.0001}
train: {iterations: 2, device: cpu}
---
work: as on a GPU
