model:
  preset: llama2-7b
  config: {num_hidden_layers: 5}
  add_tokens: [pack, train]
batch: {global_size: 40, micro_size: 1}
parallel: {tensor: 4, data: 8, zero: 2}
data:
  sources: [documents.jsonl]
  seq_len: 4096
train: {iterations: 3, precision: bf16}
--- {gpu: B200}
