# SmolLM2-135M-Instruct learns a few made-up facts from a chat file. For a GPU, add train.device=cuda.
#   packtrain train smollm2-chat
#   ray job submit --runtime-env recipes/jobs/runtime-env.yaml -- python -m packtrain train smollm2-chat
#   packtrain generate runs/smollm2-chat "Who keeps the lighthouse on Pellin Rock?"
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  sources:
    - path: data/pellin-rock.jsonl  # model-written
  seq_len: 128
batch: {global_size: 4}
optim: {lr: 3e-4, schedule: linear, weight_decay: 0}
train: {iterations: 12, device: cpu}
run: {dir: runs/smollm2-chat}
