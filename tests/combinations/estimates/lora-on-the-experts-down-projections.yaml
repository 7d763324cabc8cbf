model:
  preset: smollm2-135m
  config:
    model_type: qwen2_moe
    num_experts: 60
    num_experts_per_tok: 4
    moe_intermediate_size: 768
    shared_expert_intermediate_size: 3072
    mlp_only_layers: [0]
    num_hidden_layers: 2
  add_tokens: [pack, train]
lora:
  rank: 16
  targets: [down_proj, v_proj]
objective: {kind: distill, teacher: traced/teacher, top_k: 16}
batch: {global_size: 12, micro_size: 4}
parallel: {tensor: 8, pipeline: 2, sequence: true, schedule: 1f1b}
memory: {recompute: full}
data:
  sources: [documents.jsonl]
  seq_len: 2048
optim: {kind: muon}
train: {iterations: 3, precision: fp16}
--- {gpu: H100}
