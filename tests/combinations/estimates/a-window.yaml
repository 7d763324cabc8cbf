model:
  preset: llama2-7b
  config: {model_type: mistral, sliding_window: 1024, num_hidden_layers: 4}
batch: {global_size: 16, micro_size: 1}
parallel: {data: 8, zero: 2}
data:
  sources: [documents.jsonl]
  seq_len: 32768
train: {iterations: 3, precision: fp16, exact: true}
--- {gpu: V100}
