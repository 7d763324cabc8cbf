model:
  preset: llama3.2-1b
  config: {model_type: mixtral, num_local_experts: 8, num_experts_per_tok: 2, num_hidden_layers: 2}
lora: {rank: 16}
moe: {balance: bias}
batch: {global_size: 9, micro_size: 4}
parallel: {pipeline: 2, zero: 0, sequence: true, schedule: 1f1b}
memory: {recompute: full}
data:
  sources: [documents.jsonl]
  seq_len: 4096
train: {iterations: 3, precision: fp16}
--- {gpu: V100}
