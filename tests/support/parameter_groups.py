"""Values for `optim.groups` whose patterns overlap."""

GROUPS = [
    {"match": ["*embed_tokens*"], "lr_scale": 0.1, "weight_decay": 0},
    {"match": ["*k_proj*", "*.0.input_layernorm*"], "lr_scale": 3, "weight_decay": 0.5},
    {"match": "*.layers.1.*", "lr_scale": 0.5},
]
