model:
  preset: llama3.2-1b
  config: {num_hidden_layers: 7}
batch: {global_size: 9, micro_size: 2}
parallel: {tensor: 4, sequence: true}
memory: {recompute: full, offload: true}
data:
  sources: [documents.jsonl]
  seq_len: 512
train: {iterations: 3, precision: fp32}
--- {gpu: B200}
