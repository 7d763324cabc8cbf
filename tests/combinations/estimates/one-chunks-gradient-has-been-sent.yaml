model:
  preset: llama2-7b
  config: {model_type: qwen3_moe, num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768, head_dim: 128, num_hidden_layers: 2}
objective: {kind: dpo}
moe: {balance: bias}
batch: {global_size: 1280, micro_size: 4}
parallel: {tensor: 3, data: 64, expert: 8, sequence: true}
memory: {recompute: full, offload: true}
data:
  sources: [documents.jsonl]
  seq_len: 32768
train: {iterations: 3, precision: bf16}
--- {gpu: A100}
