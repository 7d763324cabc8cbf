# Its experts are outside Transformers' interface for experts, and were left to AdamW.
model: {source: models/dbrx, tokenizer: bytes}
data: {seq_len: 61, sources: [documents.jsonl]}
batch: {global_size: 5, micro_size: 2}
parallel: {data: 2}
optim: {kind: muon, lr: 0.003, schedule: constant, warmup: 0, eps: 0.0001}
train: {iterations: 2, device: cpu}
