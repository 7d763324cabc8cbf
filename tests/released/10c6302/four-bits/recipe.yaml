seed: 0
model:
  source: /tmp/packtrain-release/base
  config: {}
  tokenizer: bytes
  add_tokens: []
  reset_tokens: []
  freeze: []
  quantize: nf4
  implementation: auto
lora:
  rank: 2
  targets: []
  modules_to_save: []
objective:
  kind: lm
  z_loss: 0.0
  lm_weight: 0.0
  options: {}
moe:
  balance: none
data:
  sources:
  - path: /tmp/packtrain-release/corpus.jsonl
    columns: {}
  seq_len: 37
  validation: 0.1
  overlong: truncate
  broken: error
  skip: []
batch:
  global_size: 3
  micro_size: 2
parallel:
  tensor: 1
  pipeline: 1
  data: 1
  expert: 1
  context: 1
  zero: 1
  sequence: false
  schedule: auto
memory:
  recompute: none
  offload: false
  offload_activations: false
optim:
  kind: adamw
  lr: 0.003
  schedule: cosine
  warmup: 2
  first_step: 1
  min_lr_ratio: 0.1
  decay_share: 0.2
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-06
  weight_decay: 0.1
  clip: 0.5
  groups: []
  options: {}
train:
  iterations: 8
  device: cpu
  precision: auto
  compile: auto
  validate_every: 4
  hang_timeout: auto
  skip_spikes: false
  exact: false
  digest_every: 100
  cross_check_budget: 0.01
evaluation:
  tasks: []
  prompts: []
  max_tokens: 64
  raw: false
checkpoint:
  every: 500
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
  dir: /tmp/packtrain-release/four-bits
phases: []
