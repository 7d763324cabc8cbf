model:
  preset: llama3.2-1b
  config: {model_type: gemma3_text, sliding_window: 1024, sliding_window_pattern: 2, num_hidden_layers: 3}
batch: {global_size: 60, micro_size: 4}
parallel: {tensor: 3, data: 3, zero: 2, sequence: true}
data:
  sources: [documents.jsonl]
  seq_len: 2048
train: {iterations: 3, precision: fp16}
--- {gpu: V100}
