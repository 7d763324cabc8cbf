seed: 0
model:
  source: /tmp/packtrain-release/base
  config: {}
  tokenizer: bytes
  add_tokens: []
  freeze: []
objective:
  kind: lm
  options: {}
data:
  sources:
  - path: /tmp/packtrain-release/corpus.jsonl
    name: words
    columns: {}
  seq_len: 37
  validation: 0.1
  overlong: truncate
  broken: error
  cache: /tmp/packtrain-release/cache
  skip: []
batch:
  global_size: 5
  micro_size: 2
parallel:
  tensor: 2
  pipeline: 2
  data: 1
  zero: 1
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
  iterations: 12
  device: cpu
  precision: auto
  compile: auto
  validate_every: 4
  hang_timeout: auto
  skip_spikes: false
  exact: true
  digest_every: 1
  cross_check_budget: 0.01
checkpoint:
  every: 1
  keep: 1
  keep_every: 0
  keep_best: 0
  snapshot_budget: 0.02
  storage_timeout: 1800.0
profile:
  iterations: []
  ranks:
  - 0
track:
  tensorboard: false
run:
  dir: /tmp/packtrain-release/exact
phases: []
