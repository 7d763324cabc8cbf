model:
  preset: llama2-7b
  config: {model_type: olmo3, sliding_window: 1024, num_hidden_layers: 2}
lora: {rank: 16}
batch: {global_size: 17, micro_size: 1}
parallel: {tensor: 2, data: 8, zero: 2, sequence: true}
data:
  sources: [documents.jsonl]
  seq_len: 512
train: {iterations: 3, precision: bf16}
--- {gpu: B200}
