"""The scripts that `benchmarks.commands` runs, each in a new process: what a user would write in place of a command,
and the calls of the SDK.

    python -m benchmarks.command_scripts NAME [ARGUMENT...]

Each script imports only what it needs. One that times calls within its process returns their seconds by name.
"""

import json
import sys
import time
from pathlib import Path

SEQ_LEN = 128
TIMED = "timed calls:"


def _causal_model(folder, dtype="float32"):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def _tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def _second_time(call):
    call()
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _rows(count):
    return [[(row * 977 + place * 31) % 49152 for place in range(SEQ_LEN)] for row in range(int(count))]


def deepspeed_estimate(folder, nodes):
    import torch
    from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs_all_cold
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        sizes = [
            each.numel() for each in AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).parameters()
        ]
    estimate_zero3_model_states_mem_needs_all_cold(sum(sizes), max(sizes), 8, int(nodes))


def datasets_map(folder, file, cache):
    """Tokenise in batches. Conversations get no loss mask, which Packtrain's do."""
    from datasets import Dataset

    tokenizer = _tokenizer(folder)

    def tokenize(batch):
        if "messages" in batch:
            return {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}
        return tokenizer(batch["text"], return_attention_mask=False)

    dataset = Dataset.from_json(file, cache_dir=cache)
    processes = 2 if "messages" in dataset.column_names else None  # for text, the tokenizer's threads are faster
    dataset.map(tokenize, batched=True, remove_columns=dataset.column_names, num_proc=processes)


def transformers_loss(folder, file):
    import torch

    model, tokenizer = _causal_model(folder), _tokenizer(folder)
    texts = [json.loads(line)["text"] for line in Path(file).read_text().splitlines()]
    ids = torch.tensor([token for each in tokenizer(texts)["input_ids"] for token in (*each, tokenizer.eos_token_id)])
    with torch.inference_mode():
        for batch in ids[: len(ids) // SEQ_LEN * SEQ_LEN].view(-1, SEQ_LEN).split(8):
            model(batch, labels=batch, use_cache=False)


def transformers_generate(folder, tokens, *prompts):
    model, tokenizer = _causal_model(folder), _tokenizer(folder)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    tokenizer.padding_side = "left"
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    model.generate(**inputs, max_new_tokens=int(tokens), do_sample=False)


def safetensors_export(state, out):
    """Turn a state dict in fp32 into weights in bf16, without Transformers."""
    import torch
    from safetensors.torch import save_file

    save_file({name: each.bfloat16() for name, each in torch.load(state, mmap=True).items()}, out)


def peft_merge(folder, adapter, out):
    from peft import PeftModel

    PeftModel.from_pretrained(_causal_model(folder), adapter).merge_and_unload().bfloat16().save_pretrained(out)


def safetensors_average(out, *folders):
    """Average in fp32, with all models in memory."""
    from safetensors.torch import load_file, save_file

    models = [load_file(f"{folder}/model.safetensors") for folder in folders]
    save_file({name: (sum(each[name].float() for each in models) / len(models)).bfloat16() for name in models[0]}, out)


def plotly_report(run, out):
    import plotly.express
    import pyarrow.json

    records = pyarrow.json.read_json(f"{run}/metrics.jsonl").select(["iteration", "loss", "grad_norm", "tokens_per_s"])
    plotly.express.line(records.to_pandas().set_index("iteration"), facet_row="variable").write_html(out)


def transformers_load(folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    AutoModelForCausalLM._model_mapping[type(AutoConfig.from_pretrained(folder))]  # imports the model's code
    started = time.perf_counter()
    _causal_model(folder)
    return {"load a model": time.perf_counter() - started}


def packtrain_load(folder):
    import packtrain_models.layers.decoder  # noqa: F401
    from packtrain_models.files.weights import initial_weights, load_weights
    from packtrain_models.layers.execution import Execution
    from packtrain_models.registry import build_model, read_config

    started = time.perf_counter()
    config = read_config(json.loads(Path(folder, "config.json").read_text()))
    load_weights(build_model(config, Execution()), initial_weights(config, 0, Path(folder)))
    return {"load a model": time.perf_counter() - started}


def transformers_calls(folder, rows):
    import torch

    model, ids = _causal_model(folder), torch.tensor(_rows(rows))

    @torch.inference_mode()
    def score():
        for batch in ids.split(8):
            logits = model(batch, use_cache=False).logits[:, :-1]
            logits.log_softmax(-1).gather(-1, batch[:, 1:, None]).tolist()

    def copy_weights():
        for each in model.state_dict().values():
            each.clone()

    return {"score": _second_time(score), "weights": _second_time(copy_weights)}


def packtrain_calls(folder, rows, out):
    import packtrain

    recipe = packtrain.Recipe(
        model={"source": folder}, data={"seq_len": SEQ_LEN}, train={"device": "cpu"}, run={"dir": out}
    )
    records = [{"input_ids": row} for row in _rows(rows)]
    with packtrain.Trainer(recipe) as trainer:
        return {
            "score": _second_time(lambda: trainer.score(records)),
            "weights": _second_time(lambda: sum(1 for _ in trainer.weights())),
        }


if __name__ == "__main__":
    if seconds := globals()[sys.argv[1]](*sys.argv[2:]):
        print(TIMED, json.dumps(seconds))
