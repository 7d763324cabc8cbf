model:
  preset: llama2-70b
  config: {model_type: olmoe, num_experts: 16, num_experts_per_tok: 4, intermediate_size: 768, num_hidden_layers: 4}
moe: {balance: sample}
batch: {global_size: 1536, micro_size: 4}
parallel: {data: 64, expert: 8, sequence: true}
memory: {recompute: selective}
data:
  sources: [documents.jsonl]
  seq_len: 4096
train: {iterations: 3, precision: bf16, compile: false}
--- {gpu: A100}
