model:
  preset: llama2-7b
  config: {num_hidden_layers: 2}
  quantize: nf4
lora:
  targets: [all, embed_tokens]
batch: {global_size: 61, micro_size: 4}
parallel: {data: 3, zero: 3, sequence: true}
data:
  sources: [documents.jsonl]
  seq_len: 512
train: {iterations: 3, precision: bf16}
--- {gpu: H100}
