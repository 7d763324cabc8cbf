model:
  preset: llama2-7b
  config: {num_hidden_layers: 2}
lora: {rank: 16}
batch: {global_size: 16, micro_size: 1}
parallel: {tensor: 2, data: 8, context: 3, zero: 2, sequence: true}
memory: {offload_activations: true}
data:
  sources: [documents.jsonl]
  seq_len: 49152
train: {iterations: 3, precision: bf16}
--- {gpu: B200}
