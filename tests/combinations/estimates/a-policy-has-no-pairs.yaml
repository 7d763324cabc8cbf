model:
  preset: smollm2-135m
  config: {model_type: qwen3, head_dim: 128, num_hidden_layers: 4}
  freeze: ['*.k_proj', '*.up_proj', '*norm']
objective: {kind: policy, beta: 0.04}
batch: {global_size: 17, micro_size: 1}
parallel: {tensor: 3, pipeline: 2, data: 8, sequence: true, schedule: 1f1b}
memory: {recompute: selective}
data:
  sources: [documents.jsonl]
  seq_len: 2048
optim: {kind: muon}
train: {iterations: 3, precision: bf16}
--- {gpu: B200}
