# SmolLM2-135M-Instruct learns a few made-up facts through LoRA. For a GPU, add train.device=cuda.
#   packtrain train smollm2-lora
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train smollm2-lora
#   packtrain export runs/smollm2-lora my-adapter --adapter
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {rank: 16, alpha: 32}
data:
  sources:
    - path: data/pellin-rock.jsonl  # model-written
  seq_len: 128
batch: {global_size: 4}
optim: {lr: 2e-3, schedule: linear, weight_decay: 0}
train: {iterations: 20, device: cpu}
run: {dir: runs/smollm2-lora}
