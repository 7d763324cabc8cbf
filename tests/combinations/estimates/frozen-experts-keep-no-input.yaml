model:
  preset: llama3.2-1b
  config: {model_type: mixtral, num_local_experts: 8, num_experts_per_tok: 2, num_hidden_layers: 4}
  add_tokens: [pack, train]
lora:
  rank: 16
  targets: [down_proj, q_proj, o_proj]
moe: {balance: bias}
batch: {global_size: 12, micro_size: 1}
parallel: {tensor: 8, pipeline: 4, data: 3, schedule: 1f1b}
memory: {recompute: selective}
data:
  sources: [documents.jsonl]
  seq_len: 32768
train: {iterations: 3, precision: fp32}
--- {gpu: H100}
