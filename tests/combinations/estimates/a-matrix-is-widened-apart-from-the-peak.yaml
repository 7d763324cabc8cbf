model:
  preset: llama2-70b
  config: {model_type: qwen3, head_dim: 128, num_hidden_layers: 2}
  quantize: nf4
lora:
  rank: 16
  targets: [up_proj]
batch: {global_size: 12, micro_size: 1}
parallel: {tensor: 2, pipeline: 2, data: 2, sequence: true, schedule: 1f1b}
memory: {recompute: selective}
data:
  sources: [documents.jsonl]
  seq_len: 4096
train: {iterations: 3, precision: bf16, exact: true}
--- {gpu: H100}
