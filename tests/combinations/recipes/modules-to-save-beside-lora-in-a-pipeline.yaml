# A bucket mixed down_proj, whose gradient is deferred, with LoRA's matrices, and was reduced before it was complete.
model: {source: models/llama, tokenizer: bytes}
lora: {rank: 3, alpha: 7.5, modules_to_save: [down_proj]}
data: {seq_len: 61, sources: [documents.jsonl]}
batch: {global_size: 5, micro_size: 1}
parallel: {pipeline: 2, data: 2}
optim: {lr: 0.003, schedule: constant, warmup: 0, eps: 0.0001}
train: {iterations: 2, device: cpu}
