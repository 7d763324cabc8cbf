model:
  preset: llama2-7b
  config: {model_type: ministral3, rope_scaling: null, num_hidden_layers: 4}
  quantize: nf4
  add_tokens: [pack, train]
lora:
  targets: [all, embed_tokens]
batch: {global_size: 128, micro_size: 2}
parallel: {data: 64, zero: 3}
memory: {recompute: selective, offload: true}
data:
  sources: [documents.jsonl]
  seq_len: 512
train: {iterations: 3, precision: fp16}
--- {gpu: V100}
