"""Training on images: the speed beside TRL, the memory of preparation, and SmolVLM learning through a kill.

    python -m benchmarks.images speed [--settings RECORDS[,checkpointing]...]
    python -m benchmarks.images scale [--images 300]
    python -m benchmarks.images learn

`speed` gives SmolVLM-256M with LoRA the same records of one 512-pixel tile in both trainers, in turns of a second. A
setting is the records in one of TRL's micro-batches. Each side uses the matrix products that it uses by default.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.turns import Contender, bare_ranks, race, spread
from packtrain import Recipe, Run
from packtrain.data.images.corners import CORNERS, corner_records
from packtrain.data.images.decoding import decoded
from packtrain.data.order.samples import Samples
from packtrain.data.prepare import prepare_data
from packtrain.node.host import peak_resident_memory
from packtrain_models.adapters import PROJECTIONS
from tests.support.cluster import Driver, kill

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_ONE_TILE = {"do_image_splitting": False}
_RECORDS_IN_A_STEP = 2


def _speed_recipe(scratch):
    """Each sample of the built-in records holds exactly two, so both trainers take the same steps."""
    settings = {
        "model": {"source": MODEL, "vision": "frozen", "processor": _ONE_TILE},
        "run.dir": Path(scratch) / "run",
    }
    settings |= {"data.seq_len": 184, "batch": {"global_size": 1}, "train.iterations": 100, "checkpoint.every": 0}
    return Recipe.load("smolvlm-lora", settings)


def trl(setting):
    """Train TRL's SFTTrainer on Packtrain's records in Packtrain's order, and print a record for each step."""
    import datasets
    import torch
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    size, *checkpointing = setting.split(",")
    times = [time.time()]

    class Timer(TrainerCallback):
        def on_log(self, *_, logs, **__):
            times.append(time.time())
            record = {"time": times[-1], "iteration_ms": 1000 * (times[-1] - times[-2]), "loss": logs["loss"]}
            print(
                json.dumps(record | {"global_batch_size": 1, "peak_memory_bytes": peak_resident_memory()}),
                file=out,
                flush=True,
            )

    with tempfile.TemporaryDirectory() as scratch:
        recipe = _speed_recipe(scratch)
        data, records = prepare_data(recipe, 1 << 20), list(corner_records())
        rows = Samples(data.plan, data.root).train(range(data.iterations))
        assert {len(row) for row in rows.documents} == {_RECORDS_IN_A_STEP}
        chosen = [records[each.row - 1] for row in rows.documents for each in row]
        table = datasets.Dataset.from_list(
            [
                {
                    "prompt": [{"role": "user", "content": each["messages"][0]["content"].removeprefix("<image>")}],
                    "completion": each["messages"][1:],
                    "images": [decoded(each["images"][0])],
                }
                for each in chosen
            ]
        )
        settings = SFTConfig(
            scratch,
            per_device_train_batch_size=int(size),
            gradient_accumulation_steps=_RECORDS_IN_A_STEP // int(size),
            train_sampling_strategy="sequential",
            learning_rate=recipe.optim.lr,
            loss_type="nll",  # the chunked loss has a far slower fallback on a CPU
            max_length=None,
            gradient_checkpointing=bool(checkpointing),
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        lora = LoraConfig(r=recipe.lora.rank, target_modules=rf".*text_model.*\.({'|'.join(PROJECTIONS)})")
        out = sys.stdout
        with contextlib.redirect_stdout(sys.stderr):
            SFTTrainer(
                AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32),
                settings,
                train_dataset=table,
                processing_class=AutoProcessor.from_pretrained(MODEL, **_ONE_TILE),
                peft_config=lora,
                callbacks=[Timer()],
            ).train()


def speed(scratch, settings):
    with contextlib.ExitStack() as stack:
        everyone = [stack.enter_context(bare_ranks("ours", _speed_recipe(scratch), scratch))]
        everyone[0].warm_up_alone()
        for setting in settings:
            everyone.append(other := stack.enter_context(Contender(setting, Path(scratch) / f"{setting}.jsonl")))
            with other.metrics.open("w") as out:
                other.start("-m", "benchmarks.images", "trl", "--settings", setting, stdout=out).warm_up_alone()
        rates = race(everyone, 1, 5, counted="global_batch_size")
    for each in everyone:
        records, ratio = each.records(), statistics.median(rates["ours"]) / statistics.median(rates[each.name])
        per_second = spread([_RECORDS_IN_A_STEP * rate for rate in rates[each.name]], 2)
        memory = records[-1]["peak_memory_bytes"] / 2**20
        print(
            f"{each.name}: {per_second} records/s, ours {ratio:.2f}x, {memory:.0f} MiB, loss {records[0]['loss']:.4f}"
        )


def scale(scratch, count):
    """Prepare `count` photographs' worth of noise and then ten times as many, each in a process of its own."""
    from tests.support.image_models import image_model, noise

    model = image_model(Path(scratch) / "model", "llava")
    turns = [{"role": "user", "content": "<image>What is it?"}, {"role": "assistant", "content": "Noise."}]
    for number in range(10 * count):
        noise(Path(scratch) / f"{number}.jpg", (640, 480), number)
    for images in (count, 10 * count):
        lines = (json.dumps({"messages": turns, "images": [f"{number}.jpg"]}) + "\n" for number in range(images))
        (path := Path(scratch) / f"{images}.jsonl").write_text("".join(lines))
        data = {"sources": [path], "seq_len": 128, "cache": Path(scratch) / f"cache-{images}"}
        recipe = Recipe(model={"source": model, "vision": "frozen"}, data=data, train={"iterations": 1})
        (stored := path.with_suffix(".yaml")).write_text(recipe.to_yaml())
        started = time.time()
        command = [sys.executable, "-m", "benchmarks.images", "prepare", "--settings", stored]
        peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        size = sum((Path(scratch) / f"{number}.jpg").stat().st_size for number in range(images))
        print(f"{images} images, {size / 2**20:.0f} MiB: peak {peak / 2**20:.0f} MiB, {time.time() - started:.0f} s")


def _accuracies(folder, count=24, **changes):
    """Return the shares of held-out images whose answer is the likeliest of the four, and is generated exactly."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    from tests.support.image_models import processed

    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(folder, **changes)
    likeliest = generated = 0
    for record in corner_records(count, seed=1):
        question, answer = record["messages"]
        with tempfile.NamedTemporaryFile() as file, torch.no_grad():
            Path(file.name).write_bytes(record["images"][0])
            each = [processed(processor, [question, answer | {"content": text}], [file.name]) for text in CORNERS]
            (first, start), ids = each[0], torch.cat([inputs["input_ids"] for inputs, _ in each])
            seen = model.model.get_image_features(
                first["pixel_values"], first["pixel_attention_mask"], return_dict=True
            )
            said = model.generate(
                input_ids=ids[:1, :start], mm_encoder_outputs={"image": seen}, max_new_tokens=4, do_sample=False
            )
            seen.pooler_output = [*seen.pooler_output] * len(CORNERS)
            logits = model(
                input_ids=ids, mm_encoder_outputs={"image": seen}, logits_to_keep=ids.shape[1] - start + 1
            ).logits
            scores = logits[:, :-1].log_softmax(-1).gather(2, ids[:, start:, None])[:, :2].sum((1, 2))  # the two words
        likeliest += CORNERS[scores.argmax()] == answer["content"]
        generated += processor.decode(said[0, start:], skip_special_tokens=True).strip() == answer["content"]
    return f"likeliest {likeliest}/{count}, generated {generated}/{count}"


def learn(scratch):
    settings = {"run.dir": Path(scratch) / "run", "parallel.data": 2, "checkpoint.snapshot_budget": 1}
    recipe = Recipe.load("smolvlm-lora", settings)
    with Driver(recipe, scratch) as driver:
        driver.until(lambda: len(driver.metrics()) >= 12, "12 iterations", 400)
        kill(driver.ranks()[1]["pid"])
        assert (driver.wait(400), len(driver.events("fault"))) == (0, 1), driver.log.read_text()[-3000:]
        records = driver.metrics()
        print(driver.log.read_text(), f"{time.time() - driver.started:.0f} s")
    waited = sum(each["data_ms"] for each in records) / sum(each["iteration_ms"] for each in records)
    print(f"loss {records[0]['loss']:.3f} to {records[-1]['loss']:.3f}; waited for data {waited:.2%} of the time")
    print("export:", _accuracies(Run(recipe.run.dir).export(Path(scratch) / "export")), flush=True)
    print("base, on the same tiles:", _accuracies(MODEL, **recipe.model.processor), flush=True)
    print("base, on its own 512-pixel tiles:", _accuracies(MODEL, **_ONE_TILE))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("speed", "scale", "learn", "trl", "prepare"))
    parser.add_argument("--settings", nargs="+", default=["1", "2"])
    parser.add_argument("--images", type=int, default=300)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        match arguments.what:
            case "speed":
                speed(scratch, arguments.settings)
            case "scale":
                scale(scratch, arguments.images)
            case "learn":
                learn(scratch)
            case "trl":
                trl(arguments.settings[0])
            case "prepare":
                prepare_data(Recipe.load(arguments.settings[0]), 331)
                print(peak_resident_memory())


if __name__ == "__main__":
    main()
