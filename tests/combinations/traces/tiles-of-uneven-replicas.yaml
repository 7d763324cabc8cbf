# The trace passed over tiles on one replica that the other one ran, and reported a deadlock that no run has.
model:
  preset: smollm2-135m
  config: {model_type: qwen3_moe, num_experts: 4, num_experts_per_tok: 2, moe_intermediate_size: 768, num_hidden_layers: 1}
batch: {global_size: 3, micro_size: 2}
parallel: {data: 2, expert: 2, zero: 3}
memory: {recompute: full}
data: {sources: [documents.jsonl], seq_len: 40000}
train: {iterations: 3, precision: bf16}
--- {gpu: A100}
