model:
  preset: llama3.1-8b
  config:
    model_type: qwen2_moe
    num_experts: 60
    num_experts_per_tok: 4
    moe_intermediate_size: 768
    shared_expert_intermediate_size: 3072
    mlp_only_layers: [0]
    num_hidden_layers: 3
lora:
  rank: 64
  targets: [q_proj, down_proj, gate_proj]
moe: {balance: sample}
batch: {global_size: 1024, micro_size: 4}
parallel: {tensor: 4, data: 64, expert: 2, zero: 2, sequence: true}
memory: {recompute: full}
data:
  sources: [documents.jsonl]
  seq_len: 8192
train: {iterations: 3, precision: bf16}
--- {gpu: B200}
