model:
  preset: smollm2-135m
  config:
    model_type: qwen2_moe
    num_experts: 60
    num_experts_per_tok: 4
    moe_intermediate_size: 768
    shared_expert_intermediate_size: 3072
    mlp_only_layers: [0]
    num_hidden_layers: 4
  add_tokens: [pack, train]
objective: {kind: distill, teacher: traced/teacher, top_k: 64}
moe: {balance: sample}
batch: {global_size: 12, micro_size: 2}
parallel: {zero: 2}
memory: {recompute: full}
data:
  sources: [documents.jsonl]
  seq_len: 2048
train: {iterations: 3, precision: bf16}
--- {gpu: A100}
