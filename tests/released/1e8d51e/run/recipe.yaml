seed: 0
model:
  config:
    vocab_size: 263
    hidden_size: 16
    intermediate_size: 23
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    tie_word_embeddings: true
data:
  sources:
  - path: /tmp/packtrain-release/corpus.jsonl
  seq_len: 37
  validation: 0.1
  overlong: truncate
  broken: error
  cache: /tmp/packtrain-release/cache
batch:
  global_size: 7
  micro_size: 2
parallel:
  tensor: 2
  pipeline: 1
  data: 2
  zero: 2
  sequence: false
memory:
  recompute: none
  offload: false
optim:
  lr: 0.003
  schedule: cosine
  warmup: 2
  min_lr_ratio: 0.1
  decay_share: 0.2
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-06
  weight_decay: 0.1
  clip: 0.5
train:
  iterations: 24
  device: cpu
  precision: auto
  compile: auto
  validate_every: 4
  hang_timeout: auto
checkpoint:
  every: 500
  keep: 3
  snapshot_budget: 0.02
profile:
  iterations: []
  ranks:
  - 0
track:
  tensorboard: true
run:
  dir: /tmp/packtrain-release/run
